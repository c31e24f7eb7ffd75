#include "common/system/process/cgroup.h"

#include <filesystem>
#include <fstream>
#include <map>

#include "common/system/process/scratch_directory.h"
#include "gtest/gtest.h"

namespace gradmesh {
namespace {

CgroupLimits LimitsWith(const std::map<std::string, std::string>& files) {
  const auto scratch = ScratchDirectory::Create().value();
  const std::filesystem::path root = scratch->path();
  for (const auto& [name, contents] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << contents << '\n';
  }
  return ReadCgroupLimits(root / "memberships", root);
}

TEST(Cgroup, TheTightestGroupAboveAProcessCounts) {
  const CgroupLimits limits = LimitsWith({{"memberships", "0::/slice/job"},
                                          {"slice/cpu.max", "250000 100000"},
                                          {"slice/memory.max", "9000"},
                                          {"slice/job/cpu.max", "max 100000"},
                                          {"slice/job/memory.max", "4000"},
                                          {"slice/other/cpu.max", "1000 100000"}});
  EXPECT_EQ(limits.cores, 2.5);
  EXPECT_EQ(limits.memory, 4000);
}

TEST(Cgroup, AContainerOfVersionOneSeesItsGroupAsTheTop) {
  const CgroupLimits limits =
      LimitsWith({{"memberships", "4:cpu,cpuacct:/docker/a\n3:memory:/docker/a"},
                  {"cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                  {"cpu,cpuacct/cpu.cfs_period_us", "100000"},
                  {"memory/memory.limit_in_bytes", "7000"}});
  EXPECT_EQ(limits.cores, 0.5);
  EXPECT_EQ(limits.memory, 7000);
}

TEST(Cgroup, ThereMayBeNoLimit) {
  const CgroupLimits limits = LimitsWith({{"memberships", "0::/\n1:cpu:/"},
                                          {"memory.max", "max"},
                                          {"cpu/cpu.cfs_quota_us", "-1"},
                                          {"cpu/cpu.cfs_period_us", "100000"}});
  EXPECT_EQ(limits.cores, std::nullopt);
  EXPECT_EQ(limits.memory, std::nullopt);
}

}  // namespace
}  // namespace gradmesh
