// Reads the CPU and memory limits that a container or a batch scheduler has set.

#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_CGROUP_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_CGROUP_H_

#include <cstdint>
#include <optional>
#include <string>

namespace gradmesh {

// The tightest limits of a cgroup (v1 or v2) and its ancestors. `memory` is in bytes, and a field
// is empty if there is no limit.
struct CgroupLimits {
  std::optional<double> cores;
  std::optional<int64_t> memory;
};

// Returns the limits of this process. Tests pass other paths.
CgroupLimits ReadCgroupLimits(const std::string& memberships = "/proc/self/cgroup",
                              const std::string& mount = "/sys/fs/cgroup");

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_CGROUP_H_
