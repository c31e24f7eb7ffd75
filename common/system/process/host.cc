#include "common/system/process/host.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <fstream>

#include "common/system/process/cgroup.h"

namespace gradmesh {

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
  // The quota is rounded down, since threads that wait for each other all stall once it is spent.
  return static_cast<int>(std::clamp(ReadCgroupLimits().cores.value_or(allowed), 1.0, allowed));
}

int64_t UsableMemory() {
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(ReadCgroupLimits().memory.value_or(installed), installed);
}

int64_t ResidentMemory() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;  // The second number is the resident size.
  return pages * sysconf(_SC_PAGESIZE);
}

int64_t FreeBytes(const std::string& folder) {
  std::error_code error;
  const uintmax_t bytes = std::filesystem::space(folder, error).available;
  return error ? 0 : static_cast<int64_t>(std::min<uintmax_t>(bytes, INT64_MAX));
}

int64_t OpenFileLimit() { return sysconf(_SC_OPEN_MAX); }

void RaiseOpenFileLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace gradmesh
