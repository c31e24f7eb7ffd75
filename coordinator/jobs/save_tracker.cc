#include "coordinator/jobs/save_tracker.h"

#include <utility>

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kSaveRetry = absl::Milliseconds(250);

}  // namespace

int64_t SaveTracker::MarkChanged(int64_t job) {
  changed_.insert(job);
  return ++revision_;
}

std::set<int64_t> SaveTracker::TakeBatch() {
  // The second test lets a retry through even if the clock has been set back.
  const bool is_pausing = now_ < retry_at_ && retry_at_ - now_ <= kSaveRetry;
  if (!saving_.empty() || is_pausing) return {};
  saving_revision_ = revision_;
  return saving_ = std::exchange(changed_, {});
}

std::set<int64_t> SaveTracker::FinishBatch(bool succeeded) {
  if (succeeded) {
    stored_revision_ = saving_revision_;
  } else {
    changed_.merge(std::exchange(saving_, {}));
    refused_revision_ = saving_revision_;
  }
  retry_at_ = succeeded ? absl::InfinitePast() : now_ + kSaveRetry;
  return std::exchange(saving_, {});
}

}  // namespace gradmesh::coordinator
