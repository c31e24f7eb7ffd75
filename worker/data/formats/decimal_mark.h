// Detects whether a text file writes its numbers with decimal points or decimal commas.

#ifndef GRADMESH_WORKER_DATA_FORMATS_DECIMAL_MARK_H_
#define GRADMESH_WORKER_DATA_FORMATS_DECIMAL_MARK_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {

// Returns the marks that the job states, or that follow from those that it states.
NumberMarks StatedMarks(const v1::DataSpec& spec);
bool StatesDecimalMark(const v1::DataSpec& spec);

// Learns the decimal mark from the first cells of a file. A cell such as 1.250 or 1,250 is called
// doubtful, since its mark could also group thousands.
class DecimalMarkFinder {
 public:
  // `file` must have its columns already, and Decide sets its marks. Both arguments must outlive
  // the finder.
  DecimalMarkFinder(const ReadOptions& options, FileFacts& file);

  // Adds a cell. A `column` beyond those of `file` is one that the job does not read.
  void Add(size_t column, std::string_view text, int64_t line);

  // Sets the file's marks. A stated mark counts first, then what the job's numbers show, and then
  // how the model's files, the job's other files and the unread columns are written. Returns
  // INVALID_ARGUMENT if a doubt remains.
  absl::Status Decide(std::string_view delimiter, bool has_seen_all);

 private:
  // What some cells show about the decimal mark.
  struct Evidence {
    void Merge(const Evidence& other);
    // Returns an empty string unless some cell is unambiguous.
    std::string_view mark() const { return has_point ? "." : has_comma ? "," : ""; }

    // The number of cells that look like numbers, minus the number of those that do not.
    int64_t balance = 0;
    bool has_point = false;
    bool has_comma = false;
    bool has_doubtful_comma = false;
    // The first doubtful cell, with its place.
    std::string doubt;
  };

  // Columns of lists, categories and text are in neither group, since their marks need not be those
  // of numbers.
  enum class Columns : uint8_t { kNumbers, kUnread };
  Evidence Total(Columns which) const;

  const ReadOptions& options_;
  FileFacts& file_;
  std::vector<Evidence> columns_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_DECIMAL_MARK_H_
