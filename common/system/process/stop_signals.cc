#include "common/system/process/stop_signals.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>

namespace gradmesh {
namespace {

// This eventfd is readable from the first signal on.
int stop_event = -1;
std::atomic<int> stop_signals = 0;

void NoteStop(int signal) {
  if (signal == SIGHUP && stop_signals > 0) return;
  const int saved = errno;
  ++stop_signals;
  const uint64_t one = 1;
  [[maybe_unused]] const ssize_t written = write(stop_event, &one, sizeof one);
  errno = saved;
}

}  // namespace

void CatchStopSignals() {
  stop_event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  struct sigaction action = {};
  action.sa_handler = NoteStop;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  const bool under_nohup = hangup.sa_handler == SIG_IGN;
  if (!under_nohup) sigaction(SIGHUP, &action, nullptr);
}

int StopSignalCount() { return stop_signals; }

absl::Status InterruptionBySignal() {
  return stop_signals > 0 ? absl::CancelledError("interrupted") : absl::OkStatus();
}

bool AwaitStopSignal(absl::Duration timeout) {
  pollfd watched = {.fd = stop_event, .events = POLLIN};
  return TEMP_FAILURE_RETRY(poll(&watched, 1, absl::ToInt64Milliseconds(timeout))) > 0;
}

}  // namespace gradmesh
