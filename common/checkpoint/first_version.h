// Lets jobs resume from checkpoints of format version 1, which describe their data differently.

#ifndef GRADMESH_COMMON_CHECKPOINT_FIRST_VERSION_H_
#define GRADMESH_COMMON_CHECKPOINT_FIRST_VERSION_H_

#include "gradmesh/v1/checkpoint.pb.h"

namespace gradmesh::checkpoint {

// A checkpoint of version 1 need not state the text encoding of its files, and its staged rows are
// JSON Lines instead of Arrow. Returns the manifest with those details taken from the resuming
// job's `spec` and `data`, as far as the rows can be the same. Later versions are returned
// unchanged.
v1::CheckpointManifest WithDataAsReadNow(v1::CheckpointManifest saved, const v1::DataSpec& spec,
                                         const v1::DataSummary& data);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_FIRST_VERSION_H_
