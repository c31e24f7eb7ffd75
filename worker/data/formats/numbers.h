#ifndef GRADMESH_WORKER_DATA_FORMATS_NUMBERS_H_
#define GRADMESH_WORKER_DATA_FORMATS_NUMBERS_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/data/formats/cell.h"

// Numbers as people write them.
namespace gradmesh::data {

struct NumberMarks {
  char decimal = '.';
  std::string thousands;  // Empty if digits are not grouped.
  // The point is only assumed, so a number in which it could group thousands is not read.
  bool is_assumed = false;
};

// Whether the one point or comma in this number could also group thousands, as in 1.250.
bool CouldBeGrouped(std::string_view text);

// The result may be infinite or NaN. True and false are 1 and 0.
std::optional<double> ParseNumber(std::string_view text, const NumberMarks& marks = {});
std::optional<double> NumberIn(const Cell& cell, const NumberMarks& marks);

// Whether the cell is empty, or is one of the usual ways to say that a number is, such as NA.
bool IsMissingNumber(const Cell& cell);

// For a cell that holds no number: the error, with the option that might make it one.
absl::Status NotANumber(const Cell& cell, std::string_view expected);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_NUMBERS_H_
