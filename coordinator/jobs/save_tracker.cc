#include "coordinator/jobs/save_tracker.h"

#include <utility>

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kSaveRetry = absl::Milliseconds(250);

}  // namespace

int64_t SaveTracker::MarkChanged(int64_t job) {
  changed_.insert(job);
  changed_since_ = std::min(changed_since_, now_);
  return ++revision_;
}

std::set<int64_t> SaveTracker::TakeBatch() {
  // The second test lets a retry through even if the clock has been set back.
  const bool is_pausing = now_ < retry_at_ && retry_at_ - now_ <= kSaveRetry;
  if (!saving_.empty() || is_pausing) return {};
  saving_revision_ = revision_;
  saving_since_ = std::exchange(changed_since_, absl::InfiniteFuture());
  return saving_ = std::exchange(changed_, {});
}

std::set<int64_t> SaveTracker::FinishBatch(bool succeeded) {
  if (succeeded) {
    stored_revision_ = saving_revision_;
  } else {
    changed_.merge(std::exchange(saving_, {}));
    changed_since_ = oldest_change();
  }
  retry_at_ = succeeded ? absl::InfinitePast() : now_ + kSaveRetry;
  saving_since_ = absl::InfiniteFuture();
  return std::exchange(saving_, {});
}

}  // namespace gradmesh::coordinator
