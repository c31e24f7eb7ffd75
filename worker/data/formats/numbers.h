// Parses numbers as people write them, with decimal commas and grouped digits.

#ifndef GRADMESH_WORKER_DATA_FORMATS_NUMBERS_H_
#define GRADMESH_WORKER_DATA_FORMATS_NUMBERS_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/data/formats/cell.h"

namespace gradmesh::data {

// How a file writes its numbers.
struct NumberMarks {
  char decimal = '.';
  std::string thousands;  // This is empty if digits are not grouped.
  // If true, the decimal point is only a guess, so a number in which it could group thousands is
  // refused.
  bool is_assumed = false;
};

// Returns whether the one point or comma in a number could also group thousands, as in 1.250.
bool CouldBeGrouped(std::string_view text);

// Returns nothing if the text is no number. The result may be infinite or NaN, and "true" and
// "false" give 1 and 0.
std::optional<double> ParseNumber(std::string_view text, const NumberMarks& marks = {});
std::optional<double> NumberIn(const Cell& cell, const NumberMarks& marks);

// Returns whether the cell is empty, or is a usual word for a missing number, such as NA.
bool IsMissingNumber(const Cell& cell);

// Returns the error for a cell that holds no number, with a hint at the option that might help.
absl::Status NotANumber(const Cell& cell, std::string_view expected);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_NUMBERS_H_
