// What every communicator must do. All ranks of a launch run these tests together.

#include <vector>

#include "common/base/random.h"
#include "tests/unit/status_matchers.h"
#include "worker/comm/mpi/mpi_communicator.h"

namespace gradmesh::comm {
namespace {

Communicator* world = nullptr;

// Of such different sizes that the order of summing shows.
std::vector<float> TermsOf(int rank, int64_t count) {
  std::vector<float> terms(count);
  for (int64_t i = 0; i < count; ++i)
    terms[i] = UnitFloat(RandomBits(rank, i)) * (1 << (i + rank) % 20);
  return terms;
}

std::vector<float> SumInRankOrder(int64_t count) {
  std::vector<float> sum = TermsOf(0, count);
  for (int rank = 1; rank < world->size(); ++rank) {
    const std::vector<float> terms = TermsOf(rank, count);
    for (int64_t i = 0; i < count; ++i) sum[i] += terms[i];
  }
  return sum;
}

TEST(Communicator, AllReduceGivesEveryRankTheSameBits) {
  for (const int64_t count : {0, 1, 3, 9001, 700'001}) {
    std::vector<float> data = TermsOf(world->rank(), count);
    ASSERT_THAT(world->AllReduce({}, data.data(), count, Type::kFloat32, Reduction::kSum), IsOk());
    EXPECT_TRUE(data == SumInRankOrder(count)) << count;
  }
}

TEST(Communicator, ReducesOtherTypes) {
  int64_t largest = (int64_t{1} << 60) + world->rank();
  double sum = 0.5;
  ASSERT_THAT(world->AllReduce({}, &largest, 1, Type::kInt64, Reduction::kMax), IsOk());
  ASSERT_THAT(world->AllReduce({}, &sum, 1, Type::kFloat64, Reduction::kSum), IsOk());
  EXPECT_EQ(largest, (int64_t{1} << 60) + world->size() - 1);
  EXPECT_EQ(sum, 0.5 * world->size());
}

TEST(Communicator, StartedSumsRunBesideOtherCalls) {
  std::vector<std::vector<float>> data;
  for (const int64_t count : {300'001, 5, 77}) data.push_back(TermsOf(world->rank(), count));
  ASSERT_THAT(world->StartSum({}, data[0].data(), 300'001, Type::kFloat32, false), IsOk());
  ASSERT_THAT(world->AllReduce({}, data[1].data(), 5, Type::kFloat32, Reduction::kSum), IsOk());
  ASSERT_THAT(world->StartSum({}, data[2].data(), 77, Type::kFloat32, false), IsOk());
  std::vector<float> scattered = TermsOf(world->rank(), 99);
  ASSERT_THAT(world->StartSum({}, scattered.data(), 99, Type::kFloat32, true), IsOk());
  ASSERT_THAT(world->FinishSums({}), IsOk());
  const Range mine = EvenShare(99, world->size(), world->rank());
  for (int64_t i = mine.begin; i < mine.end; ++i) EXPECT_EQ(scattered[i], SumInRankOrder(99)[i]);
  for (const std::vector<float>& sum : data) EXPECT_TRUE(sum == SumInRankOrder(std::ssize(sum)));
}

TEST(Communicator, ReduceScatterTakesUnevenAndEmptyShares) {
  std::vector<Range> shares;
  shares.reserve(world->size());
  for (int64_t rank = 0; rank < world->size(); ++rank)
    shares.push_back({rank, rank + rank * 70'001});
  const int64_t count = shares.back().end;
  const Range mine = shares[world->rank()];
  std::vector<float> got(mine.size());
  ASSERT_THAT(world->ReduceScatter({}, TermsOf(world->rank(), count).data(), shares, got.data(),
                                   Type::kFloat32),
              IsOk());
  const std::vector<float> sum = SumInRankOrder(count);
  EXPECT_TRUE(got == std::vector(sum.begin() + mine.begin, sum.begin() + mine.end));
}

TEST(Communicator, AllToAllMovesAndCountsWhatItIsTold) {
  std::string sent;
  std::string want;
  std::vector<Range> to;
  std::vector<Range> from;
  const auto append = [](std::string& text, int sender, int receiver) {
    const int64_t begin = std::ssize(text);
    text.append((sender + 2 * receiver) % 4, static_cast<char>('A' + sender * 7 + receiver));
    return Range{begin, std::ssize(text)};
  };
  for (int peer = 0; peer < world->size(); ++peer) {
    to.push_back(append(sent, world->rank(), peer));
    from.push_back(append(want, peer, world->rank()));
  }
  std::string got(want.size(), ' ');
  const int64_t before = world->traffic().bytes_sent;
  ASSERT_THAT(world->AllToAll({}, sent.data(), to, got.data(), from), IsOk());
  EXPECT_EQ(got, want);
  EXPECT_EQ(world->traffic().bytes_sent - before, std::ssize(sent) - to[world->rank()].size());
}

TEST(Communicator, SplitKeepsTheOrderAndSeparatesTheGroups) {
  const int parity = world->rank() % 2;
  const auto group = world->Split(parity).value();
  int64_t members = 1;
  ASSERT_THAT(group->AllReduce({}, &members, 1, Type::kInt64, Reduction::kSum), IsOk());
  EXPECT_EQ(group->rank(), world->rank() / 2);
  EXPECT_EQ(members, (world->size() + 1 - parity) / 2);
}

}  // namespace
}  // namespace gradmesh::comm

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  auto mpi = gradmesh::comm::StartMpi().value();
  gradmesh::comm::world = mpi.get();
  const int status = RUN_ALL_TESTS();
  mpi.reset();
  gradmesh::comm::StopMpi();
  return status;
}
