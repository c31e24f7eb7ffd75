// Writes the files of prepared columns.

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

// Buffers and appends the values of one part of a feature (see prepared_files.h), in a file for
// each split. Errors are remembered, and Finish returns the first. The class is not thread-safe.
template <typename T>
class ColumnWriter {
 public:
  ColumnWriter(FeatureFiles files, std::string_view part) : files_(std::move(files)), part_(part) {}

  int64_t count(Split split) const {
    return splits_[split].written + std::ssize(splits_[split].buffer);
  }

  void Append(Split split, T value) {
    splits_[split].buffer.push_back(value);
    if (splits_[split].buffer.size() == kBufferItems) Flush(split);
  }

  void Append(Split split, std::span<const T> values) {
    std::vector<T>& buffer = splits_[split].buffer;
    buffer.insert(buffer.end(), values.begin(), values.end());
    if (buffer.size() >= kBufferItems) Flush(split);
  }

  // Reads back all that was appended, and calls `change` on each run of values with its split and
  // its position. With `keeps_changes`, the changed values are written back.
  void Rewrite(absl::FunctionRef<void(Split, int64_t, std::span<T>)> change,
               bool keeps_changes = true) {
    for (const Split split : {kTrain, kEval}) {
      Flush(split);
      Output& out = splits_[split];
      std::vector<T> items;
      for (int64_t at = 0; at < out.written && status_.ok(); at += kBufferItems) {
        items.resize(std::min(kBufferItems, out.written - at));
        status_ = out.file->ReadAt(at * sizeof(T), BytesOf(items)).status();
        if (status_.ok()) change(split, at, items);
        if (keeps_changes) Write(out, at, items);
      }
    }
  }

  absl::Status Finish() {
    for (const Split split : {kTrain, kEval}) {
      Flush(split);
      if (status_.ok()) status_ = splits_[split].file->Sync();
    }
    return status_;
  }

  // Deletes the files. Call this instead of Finish.
  absl::Status Discard() {
    for (const Split split : {kTrain, kEval}) {
      splits_[split].file.reset();
      status_.Update(files_.files.RemoveAll(files_.Path(split, part_)));
    }
    return status_;
  }

 private:
  static constexpr int64_t kBufferItems = 1 << 14;

  struct Output {
    std::unique_ptr<MutableFile> file;
    std::vector<T> buffer;
    int64_t written = 0;
  };

  static std::span<char> BytesOf(std::vector<T>& items) {
    return {reinterpret_cast<char*>(items.data()), items.size() * sizeof(T)};
  }

  void Write(Output& out, int64_t position, std::vector<T>& items) {
    if (!status_.ok()) return;
    status_ =
        out.file->WriteAt(position * sizeof(T), {BytesOf(items).data(), BytesOf(items).size()});
  }

  void Flush(Split split) {
    Output& out = splits_[split];
    if (out.file == nullptr) {
      auto file = files_.files.Edit(files_.Path(split, part_));
      status_.Update(file.status());
      if (file.ok()) out.file = *std::move(file);
    }
    if (status_.ok()) {
      status_ = files_.files.CheckRoom(files_.directory, std::ssize(BytesOf(out.buffer)));
    }
    Write(out, out.written, out.buffer);
    out.written += std::ssize(out.buffer);
    out.buffer.clear();
  }

  const FeatureFiles files_;
  const std::string_view part_;
  std::array<Output, 2> splits_;
  absl::Status status_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_COLUMN_WRITER_H_
