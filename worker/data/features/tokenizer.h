#ifndef GRADMESH_WORKER_DATA_FEATURES_TOKENIZER_H_
#define GRADMESH_WORKER_DATA_FEATURES_TOKENIZER_H_

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/data/formats/row_block.h"

// Cells as words. These are in Unicode's composed form, and last as long as the block.
namespace gradmesh::data {

// Empty if the cell is missing.
absl::StatusOr<std::string_view> WordOf(const Cell& cell, RowBlock& block);

// What tells one class from another among numbers. "1", "+1" and "1.0" are one, but "01", or "1.1"
// and "1.10", may be codes that differ.
std::string_view ClassKey(std::string_view number);

// Appends the tokens of a cell that is not a list.
absl::Status Tokenize(const Cell& cell, const v1::Feature::Text& options, RowBlock& block,
                      std::vector<std::string_view>& tokens);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_TOKENIZER_H_
