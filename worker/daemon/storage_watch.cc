#include "worker/daemon/storage_watch.h"

#include <unistd.h>

#include <chrono>
#include <cstring>
#include <optional>
#include <thread>

#include "absl/log/log.h"
#include "absl/synchronization/mutex.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/job_files.h"
#include "common/system/process/host.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kBetweenStorageChecks = absl::Seconds(2);
// Requests to an object store cost money, and a bucket that works seldom stops working.
constexpr absl::Duration kBetweenBucketChecks = absl::Seconds(15);
constexpr std::chrono::seconds kLongestStorageCheck(10);

absl::Status CheckStorageId(const std::string& storage, const std::string& id) {
  GM_ASSIGN_OR_RETURN(
      const std::string found,
      ReadFile(AnyFileSystem(), JoinPath(storage, job_files::kStorageToken), /*limit=*/100));
  if (found == id) return absl::OkStatus();
  return absl::FailedPreconditionError("it has another folder there, with another storage.id");
}

// An object store tells whether it takes a write only when it is given one.
absl::Status CheckIsWritable(const std::string& storage) {
  if (IsUrl(storage)) {
    const std::string path = JoinPath(storage, ".write-check");
    GM_RETURN_IF_ERROR(WriteFile(AnyFileSystem(), path, ""));
    return AnyFileSystem().RemoveAll(path);
  }
  if (access(storage.c_str(), W_OK) == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the folder is not writable: ", std::strerror(errno)));
}

// `seen` is the result of the check before, if that was of the same storage.
v1::WorkerInfo::Storage CheckStorage(const std::string& storage, const std::string& id,
                                     v1::WorkerInfo::Storage seen) {
  const bool has_worked = !seen.path().empty() && seen.error().empty();
  absl::Status status = CheckStorageId(storage, id);
  if (status.ok()) {
    seen.set_token(id);
    if (!has_worked || !IsUrl(storage)) status = CheckIsWritable(storage);
  }
  seen.set_path(storage);
  seen.set_error(Printable(status.message()));
  seen.set_free_bytes(IsUrl(storage) ? INT64_MAX : FreeBytes(storage));
  return seen;
}

}  // namespace

struct StorageWatch::State {
  absl::Mutex mutex;
  std::string path ABSL_GUARDED_BY(mutex);
  std::string id ABSL_GUARDED_BY(mutex);
  v1::WorkerInfo::Storage seen ABSL_GUARDED_BY(mutex);
  // This clock stands still while the host sleeps.
  std::optional<std::chrono::steady_clock::time_point> checking_since ABSL_GUARDED_BY(mutex);
  bool must_wake ABSL_GUARDED_BY(mutex) = false;
  bool is_closed ABSL_GUARDED_BY(mutex) = false;
};

StorageWatch::StorageWatch() : state_(std::make_shared<State>()) {
  std::thread(KeepChecking, state_).detach();
}

StorageWatch::~StorageWatch() {
  const absl::MutexLock lock(state_->mutex);
  state_->is_closed = state_->must_wake = true;
}

void StorageWatch::Watch(const std::string& path, const std::string& id, absl::Duration timeout) {
  State& state = *state_;
  const absl::MutexLock lock(state.mutex);
  if (path != state.path || id != state.id) {
    state.path = path;
    state.id = id;
    state.seen.Clear();
    state.must_wake = true;
  }
  const auto has_result = [&]() ABSL_SHARED_LOCKS_REQUIRED(state.mutex) {
    return !state.seen.path().empty();
  };
  state.mutex.AwaitWithTimeout(absl::Condition(&has_result), timeout);
}

v1::WorkerInfo::Storage StorageWatch::Seen() const {
  const absl::MutexLock lock(state_->mutex);
  v1::WorkerInfo::Storage seen = state_->seen;
  if (state_->checking_since && seen.error().empty() &&
      std::chrono::steady_clock::now() - *state_->checking_since > kLongestStorageCheck) {
    seen.set_path(state_->path);
    seen.set_error("the storage does not answer");
  }
  return seen;
}

void StorageWatch::KeepChecking(const std::shared_ptr<State>& state) {
  const absl::MutexLock lock(state->mutex);
  for (absl::Duration pause = absl::InfiniteDuration();;) {
    state->mutex.AwaitWithTimeout(absl::Condition(&state->must_wake), pause);
    if (state->is_closed) return;
    state->must_wake = false;
    state->checking_since = std::chrono::steady_clock::now();
    const std::string path = state->path;
    const std::string id = state->id;
    const v1::WorkerInfo::Storage before = state->seen;
    state->mutex.unlock();
    v1::WorkerInfo::Storage seen = CheckStorage(path, id, before);
    const bool works = seen.error().empty();
    LOG_IF(INFO, works && !before.error().empty()) << "the storage at " << path << " is back";
    LOG_IF(WARNING, !works && before.error().empty())
        << "this worker gets no jobs until it can use the coordinator's storage at " << path
        << ", which every worker must see at that same path: " << seen.error();
    state->mutex.lock();
    state->checking_since.reset();
    if (path == state->path && id == state->id) state->seen = std::move(seen);
    pause = works && IsUrl(path) ? kBetweenBucketChecks : kBetweenStorageChecks;
  }
}

}  // namespace gradmesh::worker
