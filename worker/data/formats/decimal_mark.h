#ifndef GRADMESH_WORKER_DATA_FORMATS_DECIMAL_MARK_H_
#define GRADMESH_WORKER_DATA_FORMATS_DECIMAL_MARK_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {

// The marks that the job states, or that follow from those.
NumberMarks StatedMarks(const v1::DataSpec& spec);
bool StatesDecimalMark(const v1::DataSpec& spec);

// Learns from the first cells of a file whether it has decimal points or decimal commas. A cell
// such as 1.250 or 1,250 is doubtful, since its mark could also group thousands.
class DecimalMarkFinder {
 public:
  // `file` has its columns already, and gets its marks.
  DecimalMarkFinder(const ReadOptions& options, FileFacts& file);

  // Takes a cell of one of the file's columns, or of a further column that is not read.
  void Add(size_t column, std::string_view text, int64_t line);

  // A stated mark counts first, then what the job's numbers show, and then how the model's files,
  // the job's other files and the unread columns are written. Fails if a doubt remains.
  absl::Status Settle(std::string_view delimiter, bool has_seen_all);

 private:
  // What some cells show.
  struct Evidence {
    void Merge(const Evidence& other);
    // Empty unless a cell is clear.
    std::string_view mark() const { return has_point ? "." : has_comma ? "," : ""; }

    // The cells that look like numbers, less those that do not.
    int64_t balance = 0;
    bool has_point = false;
    bool has_comma = false;
    bool has_doubtful_comma = false;
    // The first doubtful cell, with its place.
    std::string doubt;
  };

  // Lists, categories and text are neither, since their marks need not be those of numbers.
  enum class Columns : uint8_t { kNumbers, kUnread };
  Evidence Total(Columns which) const;

  const ReadOptions& options_;
  FileFacts& file_;
  std::vector<Evidence> columns_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_DECIMAL_MARK_H_
