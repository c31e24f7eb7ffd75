#include "worker/daemon/freeze_detector.h"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/system/process/process.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kShortestFreeze = absl::Seconds(2);
// Ranks send ten heartbeats a second, so a healthy one is never sampled.
constexpr absl::Duration kSilenceBeforeSampling = absl::Seconds(1);
constexpr absl::Duration kBetweenProcessSamples = absl::Milliseconds(200);
// These two limits are in hang timeouts.
constexpr int kLongestInKernel = 2;
constexpr int kLongestBusySilence = 8;

// `threads` has the letter of each thread's state.
ProcessSample::State StateOfThreads(const std::string& threads) {
  using enum ProcessSample::State;
  const auto has = [&](const char* letters) {
    return threads.find_first_of(letters) != std::string::npos;
  };
  if (has("R")) return kRunnable;
  // The freezer of cgroup v1 shows every thread as D, whereas a stall leaves the idle ones asleep.
  if (!has("S") && (has("Tt") || (threads.size() > 1 && has("D")))) return kStopped;
  return has("D") || !has("S") ? kInKernel : kAsleep;
}

}  // namespace

ProcessSample SampleProcess(pid_t pid) {
  const std::filesystem::path folder = absl::StrCat("/proc/", pid);
  std::string threads;
  std::error_code error;
  for (std::filesystem::directory_iterator thread(folder / "task", error), end;
       !error && thread != end; thread.increment(error)) {
    if (const auto fields = StatFields(thread->path()); !fields.empty()) threads += fields[0];
  }
  ProcessSample sample = {.state = StateOfThreads(threads)};
  const std::vector<std::string> fields = StatFields(folder);
  // These are minflt, majflt, utime and stime; see proc_pid_stat(5).
  for (const size_t index : {7, 9, 11, 12}) {
    int64_t count = 0;
    if (index < fields.size() && absl::SimpleAtoi(fields[index], &count)) sample.work += count;
  }
  return sample;
}

absl::Duration FreezeTimeout(absl::Duration hang_timeout) {
  return std::max(kShortestFreeze, hang_timeout / 3);
}

std::optional<std::string> FreezeDetector::Check(absl::Time last_heard, absl::Time now,
                                                 absl::FunctionRef<ProcessSample()> sample) {
  using enum ProcessSample::State;
  if (now - last_heard < kSilenceBeforeSampling || now - last_sampled_ < kBetweenProcessSamples) {
    return std::nullopt;
  }
  const ProcessSample seen = sample();
  const bool has_worked = last_sampled_ > last_heard && seen.work != work_;
  if (seen.state == kRunnable || has_worked) last_active_ = now;
  last_sampled_ = now;
  work_ = seen.work;

  const absl::Duration still = now - std::max(last_active_, last_heard);
  const auto evidence = [&](std::string_view what) {
    return absl::StrCat("it has sent no heartbeat for ",
                        absl::FormatDuration(absl::Trunc(now - last_heard, absl::Seconds(1))),
                        what);
  };
  if (seen.state == kStopped && still > FreezeTimeout(hang_timeout_)) {
    return evidence(", and is stopped by a signal, a debugger or its cgroup");
  }
  if (seen.state == kAsleep && still > (uses_gpu_ ? hang_timeout_ : FreezeTimeout(hang_timeout_))) {
    return evidence(", and none of its threads runs");
  }
  if (seen.state == kInKernel && still > kLongestInKernel * hang_timeout_) {
    return evidence(", and is stuck in the kernel, as on a disk or a driver that does not respond");
  }
  if (now - last_heard > kLongestBusySilence * hang_timeout_) {
    return evidence(", although it runs, as on a host that is far too short of memory");
  }
  return std::nullopt;
}

}  // namespace gradmesh::worker
