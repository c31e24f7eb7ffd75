#include "common/system/process/cgroup.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/str_split.h"

namespace gradmesh {
namespace {

template <typename Number>
void Tighten(std::optional<Number>& limit, Number other) {
  limit = std::min(limit.value_or(other), other);
}

// A group with no limit has "max" or -1 in place of the number.
void ReadGroup(const std::filesystem::path& group, CgroupLimits& limits) {
  double quota = 0;
  double period = 0;
  const bool has_quota = std::ifstream(group / "cpu.max") >> quota >> period ||
                         (std::ifstream(group / "cpu.cfs_quota_us") >> quota &&
                          std::ifstream(group / "cpu.cfs_period_us") >> period);
  if (has_quota && quota > 0 && period > 0) Tighten(limits.cores, quota / period);
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    if (int64_t bytes = 0; std::ifstream(group / name) >> bytes) Tighten(limits.memory, bytes);
  }
}

}  // namespace

CgroupLimits ReadCgroupLimits(const std::string& memberships, const std::string& mount) {
  CgroupLimits limits;
  std::ifstream lines(memberships);
  for (std::string line; std::getline(lines, line);) {
    // A line has a number, the controllers (in cgroup v1) and the group's path.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    // A container may see its own group mounted as the root, so the deeper paths need not exist.
    std::filesystem::path group = std::filesystem::path(mount) / fields[1];
    ReadGroup(group, limits);
    for (const auto& name : std::filesystem::path(fields[2]).relative_path()) {
      if (name == "..") break;
      ReadGroup(group /= name, limits);
    }
  }
  return limits;
}

}  // namespace gradmesh
