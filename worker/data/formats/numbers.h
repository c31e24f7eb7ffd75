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
};

// The result may be infinite or NaN. True and false are 1 and 0.
std::optional<double> ParseNumber(std::string_view text, const NumberMarks& marks = {});
std::optional<double> NumberIn(const Cell& cell, const NumberMarks& marks);

// Whether the cell is empty, or is one of the usual ways to say that a number is, such as NA.
bool IsMissingNumber(const Cell& cell);

// For a cell that holds no number: the error, with the option that might make it one.
absl::Status NotANumber(const Cell& cell, std::string_view expected);

// Learns from cells whether a file has decimal points or decimal commas.
class DecimalEvidence {
 public:
  // Returns whether this is the first cell that can be read in both ways, as 1,234 can.
  bool Add(std::string_view text);
  // By the other cells alone.
  std::optional<char> ClearMark() const;
  // Nothing if only doubtful cells speak. A point is doubted only on request.
  std::optional<char> Verdict(bool doubts_points) const;

 private:
  bool has_point_ = false;
  bool has_comma_ = false;
  bool has_doubtful_point_ = false;
  bool has_doubtful_comma_ = false;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_NUMBERS_H_
