#include "worker/rank/checkpoint/checkpoint_schedule.h"

#include <algorithm>
#include <utility>

namespace gradmesh::rank {
namespace {

// With a pause of this many times its cost after each save, saving takes 1% of the time.
constexpr int kPausePerCost = 99;
constexpr absl::Duration kShortestInterval = absl::Seconds(30);

// The first interval rests on a guess. The guess is that of a fast disk, and the interval has a
// limit, because an early save costs little and brings a measurement.
constexpr double kGuessedBytesPerSecond = 1e9;
constexpr absl::Duration kLongestFirstInterval = absl::Minutes(10);
// The first measurement alone lengthens the interval by at most this factor.
constexpr int kFirstGrowth = 4;

constexpr absl::Duration kFirstRetryDelay = absl::Seconds(2);
constexpr absl::Duration kLongestRetryDelay = absl::Minutes(5);
// A failed save that has held up training is followed by this many times as much training.
constexpr int kRetryDelayPerStall = 10;

// A write can seem to stand still for much of its time, while the disk syncs it.
constexpr int kPatiencePerCost = 3;
constexpr absl::Duration kLeastPatience = absl::Seconds(15);

}  // namespace

CheckpointSchedule::CheckpointSchedule(const v1::CheckpointSpec& spec, int64_t bytes,
                                       absl::Time now)
    : is_automatic_(spec.enabled() && !spec.has_every_steps() && !spec.has_every_seconds()),
      expected_cost_(absl::Seconds(static_cast<double>(bytes) / kGuessedBytesPerSecond)),
      last_end_(now) {
  const absl::Duration first =
      std::clamp(kPausePerCost * expected_cost_, kShortestInterval, kLongestFirstInterval);
  cost_limit_ = kFirstGrowth * first / kPausePerCost;
  if (is_automatic_) {
    interval_ = first;
  } else if (spec.enabled() && spec.has_every_seconds()) {
    interval_ = absl::Seconds(spec.every_seconds());
  }
}

void CheckpointSchedule::Record(const Save& save, absl::Time now) {
  last_end_ = now;
  if (save.has_failed) {
    retry_delay_ = std::clamp(std::max(2 * retry_delay_, kRetryDelayPerStall * save.stall),
                              kFirstRetryDelay, kLongestRetryDelay);
    return;
  }
  retry_delay_ = absl::ZeroDuration();
  // The cheaper of the last two saves counts, since an outage may have slowed either.
  expected_cost_ = std::min(save.cost, std::exchange(cost_limit_, save.cost));
  if (is_automatic_) interval_ = std::max(kShortestInterval, kPausePerCost * expected_cost_);
}

absl::Duration CheckpointSchedule::interval() const {
  return has_failed() ? retry_delay_ : interval_;
}

absl::Duration CheckpointSchedule::patience() const {
  return has_failed() ? absl::ZeroDuration()
                      : std::max(kLeastPatience, kPatiencePerCost * expected_cost_);
}

}  // namespace gradmesh::rank
