// The conformance suite that every communicator must pass. All ranks of a launch run these tests
// together.

#include "tests/conformance/communicator_suite.h"

#include <algorithm>
#include <cmath>

#include "common/base/random.h"
#include "tests/conformance/memory.h"
#include "tests/unit/status_matchers.h"

namespace gradmesh::conformance {
namespace {

using comm::Reduction;
using comm::Type;

// Returns terms whose magnitudes differ so much that the order of summing shows in the result.
std::vector<float> TermsOf(int rank, int64_t count) {
  std::vector<float> terms(count);
  for (int64_t i = 0; i < count; ++i) {
    terms[i] = UnitFloat(RandomBits(rank, i)) * (1 << (i + rank) % 20);
  }
  return terms;
}

template <typename T>
std::vector<T> Part(const std::vector<T>& all, Range range) {
  return {all.begin() + range.begin, all.begin() + range.end};
}

// Expects `got` to be this part of the sum over all ranks.
void ExpectSum(const std::vector<float>& got, Range part) {
  std::vector<float> sum = TermsOf(0, part.end);
  for (int rank = 1; rank < world->size(); ++rank) {
    std::ranges::transform(sum, TermsOf(rank, part.end), sum.begin(), std::plus());
  }
  // The terms are positive, so each addition of either order is off by at most half a last bit.
  const double rounding = adds_in_rank_order ? 0 : (world->size() - 1) * 0x1p-23;
  ASSERT_EQ(got.size(), part.size());
  for (int64_t i = 0; i < part.size(); ++i) {
    ASSERT_NEAR(got[i], sum[part.begin + i], rounding * sum[part.begin + i]) << "at " << i;
  }
}

std::vector<float> AllReduced(const std::vector<float>& terms, Reduction reduction) {
  const Array data(terms);
  EXPECT_THAT(
      world->AllReduce(TestStream(), data.data(), std::ssize(terms), Type::kFloat32, reduction),
      IsOk());
  return data.Read();
}

// Returns equal shares, and uneven shares of which the first is empty.
std::vector<std::vector<Range>> WaysToShare() {
  std::vector<Range> uneven;
  for (int64_t rank = 0, end = 3; rank < world->size(); ++rank, end = uneven.back().end) {
    uneven.push_back({end, end + rank * 70'001});
  }
  return {EvenShares(int64_t{1001} * world->size(), world->size()), uneven,
          EvenShares(0, world->size())};
}

TEST(Communicator, AllReduceGivesEveryRankTheSameBitsEveryTime) {
  for (const int64_t count : {0, 1, 3, 9001, 700'001}) {
    const std::vector<float> sum = AllReduced(TermsOf(world->rank(), count), Reduction::kSum);
    ExpectSum(sum, {0, count});
    EXPECT_TRUE(AllReduced(sum, Reduction::kMax) == sum) << count;
    EXPECT_TRUE(AllReduced(TermsOf(world->rank(), count), Reduction::kSum) == sum) << count;
  }
}

TEST(Communicator, ReducesOtherTypes) {
  const Array<int64_t> largest({(int64_t{1} << 60) + world->rank()});
  const Array<double> sum({0.5});
  ASSERT_THAT(world->AllReduce(TestStream(), largest.data(), 1, Type::kInt64, Reduction::kMax),
              IsOk());
  ASSERT_THAT(world->AllReduce(TestStream(), sum.data(), 1, Type::kFloat64, Reduction::kSum),
              IsOk());
  EXPECT_EQ(largest.Read()[0], (int64_t{1} << 60) + world->size() - 1);
  EXPECT_EQ(sum.Read()[0], 0.5 * world->size());
}

TEST(Communicator, StartedSumsRunBesideOtherCalls) {
  const int64_t even_count = int64_t{8} * world->size();
  const Array first(TermsOf(world->rank(), 300'001));
  const Array last(TermsOf(world->rank(), 77));
  const Array uneven(TermsOf(world->rank(), 99));
  const Array even(TermsOf(world->rank(), even_count));
  ASSERT_THAT(world->StartSum(TestStream(), first.data(), 300'001, Type::kFloat32, false), IsOk());
  ExpectSum(AllReduced(TermsOf(world->rank(), 5), Reduction::kSum), {0, 5});
  ASSERT_THAT(world->StartSum(TestStream(), last.data(), 77, Type::kFloat32, false), IsOk());
  ASSERT_THAT(world->StartSum(TestStream(), uneven.data(), 99, Type::kFloat32, true), IsOk());
  ASSERT_THAT(world->StartSum(TestStream(), even.data(), even_count, Type::kFloat32, true), IsOk());
  ASSERT_THAT(world->FinishStarted(TestStream()), IsOk());
  ExpectSum(first.Read(), {0, 300'001});
  ExpectSum(last.Read(), {0, 77});
  for (const std::vector<float>& scattered : {uneven.Read(), even.Read()}) {
    const Range mine = EvenShare(std::ssize(scattered), world->size(), world->rank());
    ExpectSum(Part(scattered, mine), mine);
  }
}

TEST(Communicator, ReduceScatterTakesUnevenAndEmptyShares) {
  for (const std::vector<Range>& shares : WaysToShare()) {
    const Range mine = shares[world->rank()];
    const Array terms(TermsOf(world->rank(), shares.back().end));
    const Array got(std::vector<float>(mine.size()));
    ASSERT_THAT(
        world->ReduceScatter(TestStream(), terms.data(), shares, got.data(), Type::kFloat32),
        IsOk());
    ExpectSum(got.Read(), mine);
  }
}

TEST(Communicator, AllGatherTakesUnevenAndEmptySharesAlsoInPlaceAndBesideOtherCalls) {
  for (const std::vector<Range>& shares : WaysToShare()) {
    const Range mine = shares[world->rank()];
    std::vector<char> want(shares.back().end);
    for (int64_t i = shares[0].begin; i < std::ssize(want); ++i) {
      want[i] = static_cast<char>(RandomBits(1, i));
    }
    std::vector<char> only_mine(want.size());
    std::ranges::copy(Part(want, mine), only_mine.begin() + mine.begin);
    const Array in_place(only_mine);
    const Array apart(std::vector<char>(want.size()));
    for (const Array<char>* got : {&apart, &in_place}) {
      ASSERT_THAT(world->AllGather(TestStream(), in_place.data() + mine.begin, got->data(), shares),
                  IsOk());
      EXPECT_TRUE(got->Read() == want);
    }

    const Array started(only_mine);
    ASSERT_THAT(world->StartGather(TestStream(), started.data(), shares), IsOk());
    ExpectSum(AllReduced(TermsOf(world->rank(), 5), Reduction::kSum), {0, 5});
    ASSERT_THAT(world->FinishStarted(TestStream()), IsOk());
    EXPECT_TRUE(started.Read() == want);
  }
}

TEST(Communicator, AllToAllMovesAndCountsWhatItIsTold) {
  std::vector<char> sent;
  std::vector<char> want;
  std::vector<Range> to;
  std::vector<Range> from;
  const auto append = [](std::vector<char>& text, int sender, int receiver) {
    const int64_t begin = std::ssize(text);
    text.insert(text.end(), (1 + sender + 2 * receiver) % 4,
                static_cast<char>('A' + sender * 7 + receiver));
    return Range{begin, std::ssize(text)};
  };
  for (int peer = 0; peer < world->size(); ++peer) {
    to.push_back(append(sent, world->rank(), peer));
    from.push_back(append(want, peer, world->rank()));
  }
  const Array send(sent);
  const Array got(std::vector<char>(want.size()));
  const int64_t before = world->traffic().bytes_sent;
  ASSERT_THAT(world->AllToAll(TestStream(), send.data(), to, got.data(), from), IsOk());
  EXPECT_EQ(got.Read(), want);
  EXPECT_EQ(world->traffic().bytes_sent - before, std::ssize(sent) - to[world->rank()].size());
}

TEST(Communicator, SplitKeepsTheOrderAndSeparatesTheGroups) {
  const int parity = world->rank() % 2;
  const auto group = world->Split(parity).value();
  const Array<int64_t> everyone({1});
  const Array<int64_t> members({1});
  ASSERT_THAT(world->StartSum(TestStream(), everyone.data(), 1, Type::kInt64, false), IsOk());
  ASSERT_THAT(group->AllReduce(TestStream(), members.data(), 1, Type::kInt64, Reduction::kSum),
              IsOk());
  ASSERT_THAT(world->FinishStarted(TestStream()), IsOk());
  EXPECT_EQ(group->rank(), world->rank() / 2);
  EXPECT_EQ(members.Read()[0], (world->size() + 1 - parity) / 2);
  EXPECT_EQ(everyone.Read()[0], world->size());
  EXPECT_THAT(group->Close(), IsOk());
}

TEST(Communicator, AwaitAsksUntilItIsDone) {
  int asked = 0;
  EXPECT_THAT(world->Await([&] { return ++asked == 3; }), IsOk());
  EXPECT_EQ(asked, 3);
}

}  // namespace

}  // namespace gradmesh::conformance
