#include "common/storage/s3/object_lock.h"

#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/PutObjectRequest.h>

#include <iterator>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/base/status.h"

namespace gradmesh::s3 {
namespace {

constexpr absl::Duration kBetweenRenewals = absl::Seconds(2);
constexpr absl::Duration kLeaseLife = absl::Seconds(10);
constexpr absl::Duration kBetweenLooks = absl::Milliseconds(250);

struct Holder {
  std::string owner;
  std::string etag;
  int64_t renewed = 0;  // This time is in milliseconds, by the store's clock.
};

absl::StatusOr<Holder> ReadHolder(const Object& object) {
  const auto answer = Client().GetObject(object.Make<Aws::S3::Model::GetObjectRequest>());
  GM_RETURN_IF_ERROR(object.Check("lock", answer));
  const auto& result = answer.GetResult();
  return Holder{{std::istreambuf_iterator<char>(result.GetBody()), {}},
                result.GetETag(),
                result.GetLastModified().Millis()};
}

// Writes the owner if the object has this ETag, or with an empty one, if there is no object.
// Returns the new ETag, or FAILED_PRECONDITION.
absl::StatusOr<std::string> WriteHolder(const Object& object, const std::string& owner,
                                        const std::string& etag) {
  auto request = object.Make<Aws::S3::Model::PutObjectRequest>();
  if (etag.empty()) {
    request.SetIfNoneMatch("*");
  } else {
    request.SetIfMatch(etag);
  }
  SetBody(request, owner);
  const auto answer = Client().PutObject(request);
  GM_RETURN_IF_ERROR(object.Check("lock", answer));
  return answer.GetResult().GetETag();
}

class Lease final : public FileLock {
 public:
  Lease(Object object, std::string owner)
      : object_(std::move(object)),
        owner_(std::move(owner)),
        renewer_([this] { KeepRenewing(); }) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() override {
    is_released_.Notify();
    renewer_.join();
    if (const auto holder = ReadHolder(object_); holder.ok() && holder->owner == owner_) {
      Client().DeleteObject(object_.Make<Aws::S3::Model::DeleteObjectRequest>());
    }
  }

 private:
  void KeepRenewing() const {
    while (!is_released_.WaitForNotificationWithTimeout(kBetweenRenewals)) {
      // The ETag is read anew, since a renewal may have changed it though its answer was lost.
      if (const auto holder = ReadHolder(object_); holder.ok() && holder->owner == owner_) {
        WriteHolder(object_, owner_, holder->etag).IgnoreError();
      }
    }
  }

  const Object object_;
  const std::string owner_;
  absl::Notification is_released_;
  std::thread renewer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<FileLock>> LockObject(const Object& object,
                                                     const std::string& owner) {
  std::optional<Holder> first;
  for (absl::Time since = absl::Now();; absl::SleepFor(kBetweenLooks)) {
    const absl::StatusOr<Holder> holder = ReadHolder(object);
    if (!holder.ok() && !absl::IsNotFound(holder.status())) return holder.status();
    if (holder.ok() && holder->owner != owner) {
      if (!first) {
        first = *holder;
        since = absl::Now();
      }
      if (holder->renewed != first->renewed || holder->etag != first->etag) {
        return absl::AlreadyExistsError(object.Url() + " is locked by another process");
      }
      if (absl::Now() - since < kLeaseLife) continue;
    }
    absl::Status written = WriteHolder(object, owner, holder.ok() ? holder->etag : "").status();
    if (written.ok()) return std::make_unique<Lease>(object, owner);
    // If another process was faster, the next look finds it.
    if (!absl::IsFailedPrecondition(written) || absl::Now() - since > 2 * kLeaseLife) {
      return written;
    }
  }
}

}  // namespace gradmesh::s3
