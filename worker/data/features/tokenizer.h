// Turns cells into words and tokens. The results are in Unicode's composed form (NFC), and stay
// valid as long as the block's rows do.

#ifndef GRADMESH_WORKER_DATA_FEATURES_TOKENIZER_H_
#define GRADMESH_WORKER_DATA_FEATURES_TOKENIZER_H_

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

// Returns a whole cell as one word, which is empty if the cell is missing.
absl::StatusOr<std::string_view> WordOf(const Cell& cell, RowBlock& block);

// In a file with decimal commas, drops a fraction of zeros, so that "7,0" becomes "7".
std::string_view WithoutCommaZeros(std::string_view word, const NumberMarks& marks);

// Returns the canonical spelling of a category, such as "7" for "7.0".
std::string_view CategoryKey(std::string_view word, RowBlock& block);

// Appends the tokens of a cell that is not a list.
absl::Status Tokenize(const Cell& cell, const v1::Feature::Text& options, RowBlock& block,
                      std::vector<std::string_view>& tokens);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_TOKENIZER_H_
