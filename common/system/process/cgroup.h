#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_CGROUP_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_CGROUP_H_

#include <cstdint>
#include <optional>
#include <string>

namespace gradmesh {

// The tightest limits of a control group and those above it, in version 1 or 2.
struct CgroupLimits {
  std::optional<double> cores;
  std::optional<int64_t> memory;
};

CgroupLimits ReadCgroupLimits(const std::string& memberships = "/proc/self/cgroup",
                              const std::string& mount = "/sys/fs/cgroup");

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_CGROUP_H_
