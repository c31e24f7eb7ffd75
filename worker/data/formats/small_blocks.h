// Cuts the blocks of a source into smaller ones.

#ifndef GRADMESH_WORKER_DATA_FORMATS_SMALL_BLOCKS_H_
#define GRADMESH_WORKER_DATA_FORMATS_SMALL_BLOCKS_H_

#include <memory>

#include "worker/data/formats/row_source.h"

namespace gradmesh::data {

// Returns a source with the same rows, in blocks of a few. That is for rows that name files: one
// block of a table may name gigabytes of them, which one thread would decode and hold.
std::unique_ptr<RowSource> InSmallBlocks(std::unique_ptr<RowSource> source);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_SMALL_BLOCKS_H_
