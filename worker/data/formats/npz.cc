// The reader of .npz files, which are zip archives with an array for each column.

#include <zip.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/strip.h"
#include "worker/data/formats/column_names.h"
#include "worker/data/formats/formats.h"
#include "worker/data/formats/npy.h"

namespace gradmesh::data {
namespace {

constexpr uint32_t kLongestHeader = 1 << 16;
constexpr int64_t kElementsInBlock = 1 << 16;

// One array, which is read from its first row to its last.
class Entry {
 public:
  absl::Status Open(zip_t* archive, int index) {
    zip_stat_t stat;
    file_.reset(zip_fopen_index(archive, index, 0));
    if (file_ == nullptr || zip_stat_index(archive, index, 0, &stat) != 0) {
      return BadInput(zip_strerror(archive));
    }
    std::string start(8, '\0');
    GM_RETURN_IF_ERROR(Read(start));
    if (!start.starts_with("\x93NUMPY")) return BadInput("it is not a NumPy array");
    uint32_t length = 0;
    const size_t length_bytes = start[6] == 1 ? 2 : 4;
    GM_RETURN_IF_ERROR(Read({reinterpret_cast<char*>(&length), length_bytes}));
    if (length > kLongestHeader) return BadInput("its header claims ", FormatBytes(length));
    std::string header(length, '\0');
    GM_RETURN_IF_ERROR(Read(header));
    GM_ASSIGN_OR_RETURN(array_, NpyArray::Parse(header));
    start_ = static_cast<int64_t>(start.size() + length_bytes + length);
    if (stat.size > INT64_MAX ||
        array_.rows > (static_cast<int64_t>(stat.size) - start_) / array_.row_bytes()) {
      return BadInput("it claims ", Counted(array_.rows, "row"), ", but is cut short");
    }
    if (array_.is_by_columns && stat.comp_method != ZIP_CM_STORE) {
      return BadInput(
          "it is compressed column by column, so rows cannot be streamed; save it with ",
          "numpy.savez, or after numpy.ascontiguousarray");
    }
    return absl::OkStatus();
  }

  const NpyArray& array() const { return array_; }

  absl::StatusOr<std::string> ReadRows(int64_t first, int64_t count) {
    std::string bytes(count * array_.row_bytes(), '\0');
    if (!array_.is_by_columns) {
      GM_RETURN_IF_ERROR(Read(bytes));
      // libzip verifies the checksum only on reading past the end.
      if (char spare = 0; first + count == array_.rows && zip_fread(file_.get(), &spare, 1) < 0) {
        return BadInput(zip_file_strerror(file_.get()));
      }
      return bytes;
    }
    const int64_t run = count * array_.element_bytes;
    for (int64_t i = 0; i < array_.row_elements; ++i) {
      const int64_t offset = start_ + (i * array_.rows + first) * array_.element_bytes;
      if (zip_fseek(file_.get(), offset, SEEK_SET) != 0) return BadInput("it is cut short");
      GM_RETURN_IF_ERROR(Read(std::span(bytes).subspan(i * run, run)));
    }
    return bytes;
  }

 private:
  absl::Status Read(std::span<char> bytes) {
    const int64_t count = zip_fread(file_.get(), bytes.data(), bytes.size());
    if (count == std::ssize(bytes)) return absl::OkStatus();
    return BadInput(count < 0 ? zip_file_strerror(file_.get()) : "it is cut short");
  }

  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_ = {nullptr, zip_fclose};
  NpyArray array_;
  int64_t start_ = 0;
};

class NpzSource final : public RowSource {
 public:
  absl::Status Start(const File& file, const std::string& path, const ReadOptions& options) {
    facts_ = {.path = path, .has_lines = false};
    GM_ASSIGN_OR_RETURN(bytes_, file.Map());
    zip_source_t* source = zip_source_buffer_create(bytes_->data(), bytes_->size(), 0, nullptr);
    archive_.reset(zip_open_from_source(source, ZIP_RDONLY, nullptr));
    if (archive_ == nullptr) {
      zip_source_free(source);
      return BadInput(path, ": this is not an npz file, or it is cut short");
    }
    std::vector<std::string> names;
    std::vector<int> indices;
    for (int i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
      const char* const stored = zip_get_name(archive_.get(), i, 0);
      std::string_view name = stored == nullptr ? "" : stored;
      if (!absl::ConsumeSuffix(&name, ".npy")) continue;
      names.emplace_back(name);
      indices.push_back(i);
    }
    if (names.empty()) {
      return BadInput(path, ": this zip archive holds no NumPy arrays; unpack it, or if it is a ",
                      "spreadsheet, save it as CSV");
    }
    const absl::StatusOr<std::vector<int>> positions = FindColumns(options, names, facts_);
    GM_RETURN_IF_ERROR(Annotate(path, positions.status()));
    for (const int position : *positions) GM_RETURN_IF_ERROR(AddEntry(indices[position]));
    return absl::OkStatus();
  }

  absl::StatusOr<Parser> Next() override {
    const int64_t first = rows_read_;
    const int64_t count =
        std::min(rows() - first, std::max<int64_t>(1, kElementsInBlock / weight_));
    if (count == 0) return nullptr;
    rows_read_ += count;
    std::vector<std::string> columns;
    for (Entry& entry : entries_) {
      absl::StatusOr<std::string> bytes = entry.ReadRows(first, count);
      GM_RETURN_IF_ERROR(Annotate(PlaceOf(columns.size()), bytes.status()));
      columns.push_back(*std::move(bytes));
    }
    return [this, first, count, columns = std::move(columns)](RowBlock& block) {
      for (int64_t row = 0; row < count; ++row) {
        const std::span<Cell> cells = block.AddRow(first + row + 1);
        for (size_t i = 0; i < cells.size(); ++i) {
          cells[i] = entries_[i].array().RowAt(columns[i], count, row, block);
        }
      }
      return absl::OkStatus();
    };
  }

  double share_read() const override {
    return static_cast<double>(rows_read_) / static_cast<double>(std::max<int64_t>(1, rows()));
  }

 private:
  int64_t rows() const { return entries_[0].array().rows; }
  std::string PlaceOf(size_t column) const {
    return absl::StrCat(facts_.path, ": the array ", Quoted(facts_.columns[column]));
  }

  absl::Status AddEntry(int index) {
    const std::string place = PlaceOf(entries_.size());
    GM_RETURN_IF_ERROR(Annotate(place, entries_.emplace_back().Open(archive_.get(), index)));
    const NpyArray& array = entries_.back().array();
    weight_ += std::max(array.row_elements, array.row_bytes() / 16);
    if (array.rows == rows()) return absl::OkStatus();
    return BadInput(place, " has ", Counted(array.rows, "row"), ", but ", Quoted(facts_.columns[0]),
                    " has ", rows());
  }

  std::shared_ptr<const std::string_view> bytes_;
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive_ = {nullptr, zip_discard};
  std::vector<Entry> entries_;
  int64_t weight_ = 0;  // This is the size of a row, in elements.
  int64_t rows_read_ = 0;
};

}  // namespace

OpenedSource OpenNpz(const File& file, const std::string& path, const ReadOptions& options) {
  auto source = std::make_unique<NpzSource>();
  GM_RETURN_IF_ERROR(source->Start(file, path, options));
  return source;
}

}  // namespace gradmesh::data
