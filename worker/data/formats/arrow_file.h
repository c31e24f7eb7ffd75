// Lets Arrow read through gradmesh's File interface.

#ifndef GRADMESH_WORKER_DATA_FORMATS_ARROW_FILE_H_
#define GRADMESH_WORKER_DATA_FORMATS_ARROW_FILE_H_

#include <memory>
#include <string>

#include "arrow/buffer.h"
#include "arrow/io/interfaces.h"
#include "arrow/result.h"
#include "common/storage/file_system.h"

namespace gradmesh::data {

// Adapts a File to Arrow's RandomAccessFile, and tracks how much of it has been read.
class ArrowFile final : public arrow::io::RandomAccessFile {
 public:
  explicit ArrowFile(std::unique_ptr<File> file)
      : file_(std::move(file)), size_(file_->Size().value_or(0)) {}

  double share_read() const {
    return size_ == 0 ? 1 : static_cast<double>(offset_) / static_cast<double>(size_);
  }

  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }
  arrow::Result<int64_t> GetSize() override { return size_; }
  arrow::Result<int64_t> Tell() const override { return offset_; }
  arrow::Status Seek(int64_t offset) override {
    offset_ = offset;
    return arrow::Status::OK();
  }

  arrow::Result<int64_t> Read(int64_t size, void* out) override {
    const absl::StatusOr<int64_t> count =
        file_->ReadAt(offset_, {static_cast<char*>(out), static_cast<size_t>(size)});
    if (!count.ok()) return arrow::Status::IOError(count.status().message());
    offset_ += *count;
    return *count;
  }

  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t size) override {
    std::string bytes(std::max<int64_t>(0, std::min(size, size_ - offset_)), '\0');
    ARROW_ASSIGN_OR_RAISE(const int64_t count, Read(std::ssize(bytes), bytes.data()));
    bytes.resize(count);
    return arrow::Buffer::FromString(std::move(bytes));
  }

 private:
  const std::unique_ptr<File> file_;
  const int64_t size_;
  int64_t offset_ = 0;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_ARROW_FILE_H_
