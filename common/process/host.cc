#include "common/process/host.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "common/process/cgroup.h"

namespace gradmesh {
namespace {

// Readable from the first signal on.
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

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

std::string HostId() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  return boot + std::filesystem::read_symlink("/proc/self/ns/net", error).string();
}

int UsableCores() {
  cpu_set_t cores;
  const double allowed = sched_getaffinity(0, sizeof cores, &cores) == 0
                             ? CPU_COUNT(&cores)
                             : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  // Rounded down, since threads that wait for each other all stall once the quota is spent.
  return static_cast<int>(std::clamp(ReadCgroupLimits().cores.value_or(allowed), 1.0, allowed));
}

int64_t UsableMemory() {
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(ReadCgroupLimits().memory.value_or(installed), installed);
}

int64_t ResidentMemory() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;  // The second number.
  return pages * sysconf(_SC_PAGESIZE);
}

void RaiseOpenFileLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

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

bool AwaitStopSignal(absl::Duration timeout) {
  pollfd watched = {.fd = stop_event, .events = POLLIN};
  return TEMP_FAILURE_RETRY(poll(&watched, 1, absl::ToInt64Milliseconds(timeout))) > 0;
}

}  // namespace gradmesh
