#include "common/base/trace.h"

#include <unistd.h>

#include <utility>

#include "absl/synchronization/mutex.h"

namespace gradmesh {
namespace {

struct Log {
  absl::Mutex mutex;
  std::vector<Trace::Event> events ABSL_GUARDED_BY(mutex);
};

Log& TheLog() {
  static auto* const log = new Log;
  return *log;
}

}  // namespace

void Trace::Start() { is_on_ = true; }

std::vector<Trace::Event> Trace::Stop() {
  Log& log = TheLog();
  const absl::MutexLock lock(log.mutex);
  is_on_ = false;
  return std::exchange(log.events, {});
}

void Trace::Add(Event event) {
  thread_local const int thread = gettid();
  event.thread = thread;
  Log& log = TheLog();
  const absl::MutexLock lock(log.mutex);
  if (IsOn() && std::ssize(log.events) < kMostEvents) log.events.push_back(std::move(event));
}

}  // namespace gradmesh
