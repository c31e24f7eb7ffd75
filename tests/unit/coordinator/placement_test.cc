#include "coordinator/scheduling/placement.h"

#include "tests/unit/coordinator/reports.h"

namespace gradmesh::coordinator {
namespace {

TEST(Placement, TakesFewHostsAndKeepsGroupsTogether) {
  std::vector<v1::WorkerInfo> workers;
  for (const auto& [name, slots] : {std::pair{"a", 3}, {"b", 5}, {"c", 2}, {"loopback", 4}}) {
    workers.push_back(Heartbeat(name, slots).worker());
    workers.back().set_host(name);
    if (slots != 4) workers.back().set_address(name);
  }
  std::vector<FreeCapacity> capacity;
  capacity.reserve(workers.size());
  for (const v1::WorkerInfo& worker : workers) capacity.push_back({&worker, worker.slots()});
  const auto hosts = [&](int ranks, int group) {
    std::string letters;
    for (const RankPlacement& rank : Place({ranks, ranks, group}, capacity).ranks) {
      letters += rank.worker->host()[0];
    }
    return letters;
  };
  EXPECT_EQ(hosts(4, 1), "llll");
  EXPECT_EQ(hosts(8, 1), "bbbbbaaa");
  EXPECT_EQ(hosts(8, 2), "bbbbaacc");
  EXPECT_EQ(hosts(10, 2), "bbbbbaaacc");
  EXPECT_THAT(Place({11, 11}, capacity).reason, HasSubstr(R"("loopback" needs --interface)"));
}

}  // namespace
}  // namespace gradmesh::coordinator
