#ifndef GRADMESH_COMMON_STORAGE_S3_OBJECT_READER_H_
#define GRADMESH_COMMON_STORAGE_S3_OBJECT_READER_H_

#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/storage/file_system.h"
#include "common/storage/s3/client.h"

namespace gradmesh::s3 {

// Reads ranges of the object as it was when it was opened, and fails once that has been replaced.
// Small reads fetch a window, which grows while they go forward through the object.
class ObjectReader final : public File {
 public:
  static absl::StatusOr<std::unique_ptr<ObjectReader>> Open(const Object& object);

  ObjectReader(Object object, int64_t size, std::string etag)
      : object_(std::move(object)), size_(size), etag_(std::move(etag)) {}

  const Object& object() const { return object_; }
  const std::string& etag() const { return etag_; }

  absl::StatusOr<int64_t> Size() const override { return size_; }
  absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const override;
  // Downloads the object into a file with no name in the folder for temporary files.
  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override;
  std::string Location() const override { return object_.Url(); }

 private:
  absl::Status Fetch(int64_t offset, std::span<char> buffer) const;

  const Object object_;
  const int64_t size_;
  const std::string etag_;
  mutable absl::Mutex mutex_;
  mutable std::string window_ ABSL_GUARDED_BY(mutex_);
  mutable int64_t window_start_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradmesh::s3

#endif  // GRADMESH_COMMON_STORAGE_S3_OBJECT_READER_H_
