#include "common/compiler/mesh/layout.h"

#include <algorithm>
#include <map>

#include "gradmesh/v1/job.pb.h"
#include "tests/unit/support.h"
#include "worker/data/permutation.h"

namespace gradmesh {
namespace {

TEST(Layout, EveryElementIsHeldOnceForEachCopy) {
  v1::Mesh mesh;
  mesh.set_data(2);
  mesh.set_model(3);
  const std::vector<int64_t> shape = {5, 2, 7};
  for (int code = 0; code < 64; ++code) {
    const int a = code % 4, b = code / 4 % 4, c = code / 16;
    if (a + b + c != (a | b | c)) continue;
    v1::VariablePlan layout;
    for (const int axes : {a, b, c}) layout.add_dims(static_cast<v1::Axes>(axes));
    std::vector<int> holders(Product(shape));
    for (int rank = 0; rank < 6; ++rank) {
      EXPECT_EQ(ShardSizes(mesh, layout, shape)[rank],
                ShardOf(mesh, layout, shape, rank).elements());
      const Runs runs(shape, ShardOf(mesh, layout, shape, rank));
      for (int64_t run = 0; run < runs.count(); ++run) {
        for (int64_t i = 0; i < runs.length(); ++i) ++holders.at(runs.Start(run) + i);
      }
    }
    EXPECT_THAT(holders, testing::Each(6 / GroupSize(mesh, SplitAxes(layout))))
        << FormatLayout(layout);
  }
  EXPECT_THAT(GroupOf(mesh, MeshAxis::kModel, 4), ElementsAre(3, 4, 5));
  EXPECT_THAT(GroupOf(mesh, MeshAxis::kData, 4), ElementsAre(1, 4));
}

TEST(Mesh, ItsAxesAreTheFieldsOfThePlanAndOfTheJob) {
  std::vector<std::string> names;
  for (const AxisSet axes : AxisSet::EverySubset()) {
    EXPECT_EQ(AxisSet::FromName(axes.Name()), axes);
    EXPECT_TRUE(v1::Axes_IsValid(axes.ToStored())) << axes.Name();
    names.push_back(axes.Name());
  }
  EXPECT_THAT(names, ElementsAre("unsharded", "data", "model", "data+model"));
  for (const auto* message : {v1::Mesh::descriptor(), v1::LayoutSpec::Axes::descriptor()}) {
    AxisSet all;
    for (int i = 0; i < message->field_count(); ++i) {
      EXPECT_EQ(AxisSet(static_cast<MeshAxis>(i)).Name(), message->field(i)->name());
      all = all | static_cast<MeshAxis>(i);
    }
    EXPECT_EQ(all, AxisSet::All());
  }
}

TEST(Layout, SharesTileABatchOfAnySize) {
  v1::Plan plan;
  for (const int rows : {3, 3, 2, 2}) plan.add_batch_rows(rows);
  EXPECT_EQ(BatchShare(plan, 10, 2), (Range{6, 8}));
  for (int64_t rows = 1; rows < 30; ++rows) {
    int64_t end = 0;
    for (int rank = 0; rank < 4; ++rank) {
      const Range share = BatchShare(plan, rows, rank);
      EXPECT_EQ(share.begin, std::exchange(end, share.end));
    }
    EXPECT_EQ(end, rows);
  }
}

std::vector<int64_t> Shuffled(int64_t size, uint64_t key) {
  std::vector<int64_t> rows(size);
  std::iota(rows.begin(), rows.end(), 0);
  data::Permutation(size, key).Apply(rows);
  return rows;
}

TEST(Permutation, VisitsEveryRowOnce) {
  for (const int64_t size : {1, 2, 255, 256, 257, 5000}) {
    std::vector<int64_t> rows = Shuffled(size, size);
    std::ranges::sort(rows);
    for (int64_t i = 0; i < size; ++i) ASSERT_EQ(rows[i], i);
  }
}

TEST(Permutation, FavoursNoOrder) {
  std::map<std::vector<int64_t>, int> counts;
  for (int key = 0; key < 6000; ++key) ++counts[Shuffled(3, RandomBits(0, key))];
  ASSERT_EQ(counts.size(), 6);
  // The standard deviation is 29.
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 120);
}

}  // namespace
}  // namespace gradmesh
