#include "coordinator/task_pool.h"

#include <numeric>

#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"

namespace gradmesh::coordinator {
namespace {

TEST(TaskPool, ATaskThatHangsHoldsUpOnlyItsOwnKeyWhichKeepsItsOrder) {
  constexpr absl::Duration kDeadline = absl::Minutes(2);
  absl::Notification is_hanging;
  absl::Notification may_go_on;
  absl::Notification other_has_run;
  std::vector<int> order;
  {
    TaskPool pool("test", 2);
    pool.Add(1, [&] {
      is_hanging.Notify();
      may_go_on.WaitForNotification();
    });
    for (int i = 0; i < 100; ++i) pool.Add(1, [&order, i] { order.push_back(i); });
    EXPECT_TRUE(is_hanging.WaitForNotificationWithTimeout(kDeadline));
    pool.Add(2, [&] { other_has_run.Notify(); });
    EXPECT_TRUE(other_has_run.WaitForNotificationWithTimeout(kDeadline));
    EXPECT_THAT(order, testing::IsEmpty());
    may_go_on.Notify();
  }
  std::vector<int> expected(100);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(order, expected);
}

}  // namespace
}  // namespace gradmesh::coordinator
