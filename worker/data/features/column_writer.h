#ifndef GRADMESH_WORKER_DATA_FEATURES_COLUMN_WRITER_H_
#define GRADMESH_WORKER_DATA_FEATURES_COLUMN_WRITER_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/base/status.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {

// Appends to one part of a feature, in the file of either split. Finish reports the first error.
template <typename T>
class ColumnWriter {
 public:
  ColumnWriter(FeatureFiles files, std::string_view part) : files_(std::move(files)), part_(part) {}

  int64_t count(Split split) const {
    return splits_[split].written + std::ssize(splits_[split].buffer);
  }

  void Append(Split split, T value) {
    splits_[split].buffer.push_back(value);
    if (splits_[split].buffer.size() == kBufferItems) status_.Update(Flush(split));
  }

  // Replaces each value v by mapping[v].
  void Translate(const std::vector<T>& mapping) {
    for (const Split split : {kTrain, kEval}) status_.Update(Translate(split, mapping));
  }

  absl::Status Finish() {
    for (const Split split : {kTrain, kEval}) {
      GM_RETURN_IF_ERROR(Flush(split));
      GM_RETURN_IF_ERROR(splits_[split].file->Sync());
    }
    return status_;
  }

 private:
  static constexpr int64_t kBufferItems = 1 << 14;

  struct Output {
    std::unique_ptr<File> file;
    std::vector<T> buffer;
    int64_t written = 0;
  };

  static std::span<char> BytesOf(std::vector<T>& items) {
    return {reinterpret_cast<char*>(items.data()), items.size() * sizeof(T)};
  }

  absl::Status Flush(Split split) {
    Output& out = splits_[split];
    std::vector<T> items = std::exchange(out.buffer, {});
    const int64_t first = std::exchange(out.written, out.written + std::ssize(items));
    if (out.file == nullptr) {
      GM_ASSIGN_OR_RETURN(out.file,
                          files_.files.Open(files_.Path(split, part_), FileSystem::Mode::kWrite));
    }
    return out.file->WriteAt(first * sizeof(T), {BytesOf(items).data(), BytesOf(items).size()});
  }

  absl::Status Translate(Split split, const std::vector<T>& mapping) {
    GM_RETURN_IF_ERROR(status_);
    GM_RETURN_IF_ERROR(Flush(split));
    Output& out = splits_[split];
    const int64_t total = std::exchange(out.written, 0);
    while (out.written < total) {
      out.buffer.resize(std::min(kBufferItems, total - out.written));
      GM_RETURN_IF_ERROR(out.file->ReadAt(out.written * sizeof(T), BytesOf(out.buffer)).status());
      for (T& item : out.buffer) item = mapping[item];
      GM_RETURN_IF_ERROR(Flush(split));
    }
    return absl::OkStatus();
  }

  const FeatureFiles files_;
  const std::string_view part_;
  std::array<Output, 2> splits_;
  absl::Status status_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_COLUMN_WRITER_H_
