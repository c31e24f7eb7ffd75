#include "coordinator/scheduling/worker_registry.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace gradmesh::coordinator {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class LostWorkersTest : public testing::Test {
 protected:
  // Lets time pass, in which the `heard` workers report twice a second. Returns those that are
  // lost.
  std::vector<std::string> Pass(int seconds, const std::vector<std::string>& heard) {
    std::vector<std::string> lost;
    for (int i = 0; i < 2 * seconds; ++i) {
      now_ += absl::Milliseconds(500);
      for (const std::string& id : heard) {
        v1::WorkerReport report;
        report.mutable_worker()->set_id(id);
        report.mutable_worker()->set_name(id);
        workers_.Update(report, now_);
      }
      for (const auto& [id, what] : workers_.TakeGone(now_)) lost.push_back(id);
    }
    return lost;
  }

  absl::Time now_ = absl::FromUnixSeconds(1000);
  WorkerRegistry workers_{absl::Seconds(5)};
};

TEST_F(LostWorkersTest, AWorkerThatAloneIsSilentIsLostAtTheTimeout) {
  Pass(1, {"a", "b"});
  EXPECT_THAT(Pass(5, {"a"}), IsEmpty());
  EXPECT_THAT(Pass(1, {"a"}), ElementsAre("b"));
}

TEST_F(LostWorkersTest, ACoordinatorThatIsCutOffBrieflyLosesNoWorker) {
  Pass(1, {"a", "b"});
  EXPECT_THAT(Pass(10, {}), IsEmpty());
  EXPECT_THAT(Pass(3, {"a"}), IsEmpty());
  EXPECT_THAT(Pass(10, {"a", "b"}), IsEmpty());
  EXPECT_THAT(Pass(16, {}), ElementsAre("a", "b"));
}

TEST_F(LostWorkersTest, AWorkerHasTimeToReconnectAfterTheCoordinatorsRestart) {
  v1::WorkerInfo late;
  late.set_id("late");
  late.set_name("late");
  workers_.Expect(late, now_);
  EXPECT_THAT(Pass(15, {"a"}), IsEmpty());
  EXPECT_THAT(Pass(1, {"a"}), ElementsAre("late"));
}

}  // namespace
}  // namespace gradmesh::coordinator
