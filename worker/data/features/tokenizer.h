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

// The word of a cell without the zeros after a decimal comma, in a file that has such commas.
std::string_view WithoutCommaZeros(std::string_view word, const NumberMarks& marks);

// The one spelling that all ways to write a category have, such as "7" for "7.0".
std::string_view CategoryKey(std::string_view word, RowBlock& block);

// Appends the tokens of a cell that is not a list.
absl::Status Tokenize(const Cell& cell, const v1::Feature::Text& options, RowBlock& block,
                      std::vector<std::string_view>& tokens);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_TOKENIZER_H_
