#include "common/storage/s3/object_reader.h"

#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "common/base/status.h"

namespace gradmesh::s3 {
namespace {

constexpr int64_t kSmallestWindow = 64 << 10;
constexpr int64_t kLargestWindow = 16 << 20;

}  // namespace

absl::StatusOr<std::unique_ptr<ObjectReader>> ObjectReader::Open(const Object& object) {
  if (object.key.empty()) {
    return absl::FailedPreconditionError(object.Url() + " is a bucket, not a file");
  }
  const auto head = Client().HeadObject(object.Make<Aws::S3::Model::HeadObjectRequest>());
  GM_RETURN_IF_ERROR(object.Check("open", head));
  return std::make_unique<ObjectReader>(object, head.GetResult().GetContentLength(),
                                        head.GetResult().GetETag());
}

absl::StatusOr<int64_t> ObjectReader::ReadAt(int64_t offset, std::span<char> buffer) const {
  const int64_t end = std::min(size_, offset + std::ssize(buffer));
  const absl::MutexLock lock(mutex_);
  int64_t at = offset;
  while (at < end) {
    const int64_t held = std::ssize(window_);
    if (at < window_start_ || at >= window_start_ + held) {
      // A read that skips a little, as that of a shard of columns does, still goes forward.
      const bool goes_forward = at >= window_start_ && at <= window_start_ + 2 * held;
      const int64_t wanted = std::max(end - at, goes_forward ? 2 * held : 0);
      std::string bytes(std::min(size_ - at, std::clamp(wanted, kSmallestWindow, kLargestWindow)),
                        '\0');
      GM_RETURN_IF_ERROR(Fetch(at, bytes));
      window_ = std::move(bytes);
      window_start_ = at;
    }
    at += static_cast<int64_t>(window_.copy(&buffer[at - offset], end - at, at - window_start_));
  }
  return at - offset;
}

absl::StatusOr<std::shared_ptr<const std::string_view>> ObjectReader::Map() const {
  if (size_ == 0) return std::make_shared<const std::string_view>();
  std::error_code error;
  std::string path = std::filesystem::temp_directory_path(error) / "gradmesh-XXXXXX";
  const int descriptor = mkstemp(path.data());
  if (descriptor < 0) {
    const int cause = errno;
    return SystemError(cause, "cannot download ", object_.Url(), " to ", path);
  }
  close(descriptor);
  const auto copy = LocalFileSystem().Edit(path);
  unlink(path.c_str());
  GM_RETURN_IF_ERROR(copy.status());
  GM_RETURN_IF_ERROR(LocalFileSystem().CheckRoom(ParentOf(path), size_));
  std::string piece;
  for (int64_t at = 0; at < size_; at += kLargestWindow) {
    piece.resize(std::min(kLargestWindow, size_ - at));
    GM_RETURN_IF_ERROR(Fetch(at, piece));
    GM_RETURN_IF_ERROR((*copy)->WriteAt(at, piece));
  }
  return (*copy)->Map();
}

absl::Status ObjectReader::Fetch(int64_t offset, std::span<char> buffer) const {
  auto request = object_.Make<Aws::S3::Model::GetObjectRequest>();
  request.SetRange(absl::StrCat("bytes=", offset, "-", offset + std::ssize(buffer) - 1));
  request.SetIfMatch(etag_);
  const auto answer = Client().GetObject(request);
  GM_RETURN_IF_ERROR(object_.Check("read", answer));
  std::istream& body = answer.GetResult().GetBody();
  // A longer answer is from a store that ignores ranges, and would hold the wrong bytes.
  if (body.read(buffer.data(), std::ssize(buffer)) && body.peek() == EOF) return absl::OkStatus();
  return OutageError("cannot read " + object_.Url() + ": the answer has the wrong length");
}

}  // namespace gradmesh::s3
