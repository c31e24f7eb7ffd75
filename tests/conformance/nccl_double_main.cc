// Runs the suite on the NCCL double, and tests what only a double can show. With the argument
// "early", operations read their inputs as early as they may, and else as late.

#include <nccl.h>

#include <cstdlib>
#include <cstring>

#include "tests/conformance/communicator_suite.h"
#include "tests/conformance/memory.h"
#include "tests/unit/status_matchers.h"
#include "worker/comm/comm_progress.h"
#include "worker/comm/mpi/mpi_communicator.h"
#include "worker/comm/nccl/nccl_communicator.h"

namespace gradmesh::conformance {
namespace {

using absl::StatusCode;
using Fault = NcclDouble::Fault;

comm::Communicator* hosts = nullptr;

cudaStream_t CudaStream() { return static_cast<cudaStream_t>(TestStream().handle); }

class NcclFaults : public testing::Test {
 protected:
  void TearDown() override {
    EXPECT_EQ(state_.fault, Fault::kNone) << "the fault has not fired";
    state_.EndStuckOperations();
    state_ = {.reads_early = state_.reads_early};
  }

  absl::Status SumAndAwait(comm::Communicator& group, int64_t count = 4) {
    const absl::Status status = group.AllReduce(TestStream(), data_.data(), count,
                                                comm::Type::kFloat32, comm::Reduction::kSum);
    return status.ok() ? group.Await([] { return cudaStreamQuery(CudaStream()) == cudaSuccess; })
                       : status;
  }

  NcclDouble& state_ = NcclDouble::Get();
  const Array<float> data_{std::vector<float>(8)};
  std::unique_ptr<comm::Communicator> nccl_ = comm::StartNccl(*hosts, absl::Minutes(4)).value();
};

TEST_F(NcclFaults, ANetworkErrorStaysWithAllCommunicators) {
  const auto part = nccl_->Split(0).value();
  state_.fault = Fault::kNetworkError;
  EXPECT_THAT(SumAndAwait(*part), FailsWith(StatusCode::kAborted, "network error"));
  EXPECT_THAT(SumAndAwait(*nccl_), FailsWith(StatusCode::kAborted, "network error"));
  EXPECT_THAT(nccl_->Split(0), FailsWith(StatusCode::kAborted, "network error"));
  EXPECT_THAT(nccl_->Close(), FailsWith(StatusCode::kAborted, "network error"));
}

TEST_F(NcclFaults, AFailedCallKeepsTheWordsOfCuda) {
  state_.fault = Fault::kFailedLaunch;
  EXPECT_THAT(SumAndAwait(*nccl_), FailsWith(StatusCode::kAborted, "device-side assert triggered"));
}

TEST_F(NcclFaults, AWaitForWhatNeverEndsGivesUp) {
  const auto alone =
      comm::StartNccl(comm::NewNcclId().value(), 0, 1, absl::Milliseconds(500)).value();
  state_.fault = Fault::kSilentStall;
  EXPECT_THAT(SumAndAwait(*alone), FailsWith(StatusCode::kDeadlineExceeded, "after 500ms"));
}

// Any call that freed an unclosed communicator would wait for a collective that is stuck.
TEST_F(NcclFaults, OnlyACommunicatorThatWasClosedIsFreed) {
  const int open = state_.open_communicators;
  EXPECT_THAT(nccl_->Split(0).value()->Close(), IsOk());
  EXPECT_EQ(state_.open_communicators, open);
  state_.fault = Fault::kSilentStall;
  ASSERT_THAT(nccl_->StartSum(TestStream(), data_.data(), 4, comm::Type::kFloat32, false), IsOk());
  nccl_.reset();
  EXPECT_EQ(state_.open_communicators, open);
}

TEST_F(NcclFaults, ProgressShowsARankThatIsBlockedInNcclAsWaiting) {
  std::vector<bool> was_waiting;
  state_.while_blocked = [&] {
    was_waiting.push_back(comm::CommProgress::Get().Read().is_waiting);
  };
  const auto whole = comm::StartNccl(*hosts, absl::Minutes(4)).value();
  const auto part = whole->Split(0).value();
  ASSERT_THAT(SumAndAwait(*part), IsOk());
  ASSERT_THAT(part->Close(), IsOk());
  // The calls are those that start, split, connect, finalize and destroy.
  EXPECT_EQ(was_waiting, std::vector(5, true));
  EXPECT_FALSE(comm::CommProgress::Get().Read().is_waiting);
}

TEST_F(NcclFaults, ASplitWaitsForWhatWasStarted) {
  ASSERT_THAT(nccl_->StartSum(TestStream(), data_.data(), 4, comm::Type::kFloat32, false), IsOk());
  EXPECT_THAT(nccl_->Split(0), IsOk());
}

TEST_F(NcclFaults, TheEnvironmentCannotMakeACommunicatorNonBlocking) {
  setenv("NCCL_COMM_BLOCKING", "0", /*replace=*/1);
  EXPECT_THAT(comm::StartNccl(*hosts, absl::Minutes(4)), IsOk());
}

TEST_F(NcclFaults, AnOldVersionIsRefused) {
  state_.version = 22707;
  EXPECT_THAT(comm::StartNccl(*hosts, absl::Minutes(4)),
              FailsWith(StatusCode::kFailedPrecondition, "NCCL 2.27.7, and gradmesh needs 2.28.0"));
}

TEST_F(NcclFaults, EveryRankRefusesVersionsThatDiffer) {
  if (hosts->size() == 1) GTEST_SKIP() << "one rank has one version";
  if (hosts->rank() == 1) state_.version = 22903;
  EXPECT_THAT(comm::StartNccl(*hosts, absl::Minutes(4)),
              FailsWith(StatusCode::kFailedPrecondition, "NCCL 2.28.9, but rank 1 has 2.29.3"));
}

TEST_F(NcclFaults, AnUnevenGatherBringsEachRemoteByteIntoAHostOnce) {
  constexpr int kRanksOnAHost = 2;
  const int host = hosts->rank() / kRanksOnAHost;
  setenv("NCCL_HOSTID", std::to_string(host).c_str(), /*replace=*/1);
  const auto spread = comm::StartNccl(*hosts, absl::Minutes(4)).value();
  unsetenv("NCCL_HOSTID");
  const std::vector<Range> shares = EvenShares(100 * hosts->size() + 1, hosts->size());
  const Array all(std::vector<char>(shares.back().end));
  ASSERT_THAT(spread->StartGather(TestStream(), all.data(), shares), IsOk());
  ASSERT_THAT(spread->Close(), IsOk());

  std::vector<int64_t> entered(hosts->size());
  entered[host] = state_.bytes_from_other_hosts;
  ASSERT_THAT(hosts->AllReduce({}, entered.data(), std::ssize(entered), comm::Type::kInt64,
                               comm::Reduction::kSum),
              IsOk());
  int64_t remote = 0;
  for (int rank = 0; rank < hosts->size(); ++rank) {
    if (rank / kRanksOnAHost != host) remote += shares[rank].size();
  }
  EXPECT_EQ(entered[host], remote);
}

TEST_F(NcclFaults, ProgressTellsAGpuThatComputesFromOneThatWaits) {
  bool has_computed = false;
  CudaStream()->AddUntilTrue([&] { return has_computed; });
  state_.fault = Fault::kSilentStall;
  ASSERT_THAT(nccl_->StartSum(TestStream(), data_.data(), 4, comm::Type::kFloat32, false), IsOk());
  EXPECT_FALSE(comm::CommProgress::Get().Read().is_waiting);
  has_computed = true;
  cudaStreamSynchronize(CudaStream());
  EXPECT_TRUE(comm::CommProgress::Get().Read().is_waiting);
}

// The remaining tests show that the double would notice if the communicator broke a rule.
TEST_F(NcclFaults, UnequalCountsAreNoticed) {
  const absl::Status status = SumAndAwait(*nccl_, hosts->rank() == 0 ? 3 : 4);
  EXPECT_EQ(status.ok(), hosts->size() == 1) << status;
}

TEST_F(NcclFaults, AnotherOrderAcrossCommunicatorsIsNoticed) {
  const auto other = nccl_->Split(0).value();
  const absl::Status status = SumAndAwait(hosts->rank() == 0 ? *nccl_ : *other);
  EXPECT_EQ(status.ok(), hosts->size() == 1) << status;
}

TEST_F(NcclFaults, CallsOutOfTurnAreRefused) {
  ncclUniqueId id;
  ncclComm_t comm = nullptr;
  ASSERT_EQ(ncclGetUniqueId(&id), ncclSuccess);
  ASSERT_EQ(ncclCommInitRank(&comm, 1, id, 0), ncclSuccess);
  float* const data = data_.data();
  const auto sum = [&](float* out) {
    return ncclAllReduce(data, out, 4, ncclFloat32, ncclSum, comm, CudaStream());
  };
  EXPECT_EQ(ncclSend(data, 1, ncclFloat32, 0, comm, CudaStream()), ncclInvalidUsage);
  EXPECT_EQ(sum(data + 1), ncclInvalidArgument);
  EXPECT_EQ(sum(data), ncclSuccess);
  ncclComm_t part = nullptr;
  EXPECT_EQ(ncclCommSplit(comm, 0, 0, &part, nullptr), ncclInvalidUsage);
  EXPECT_EQ(ncclCommDestroy(comm), ncclInvalidUsage);
}

}  // namespace
}  // namespace gradmesh::conformance

int main(int argc, char** argv) {
  namespace conformance = gradmesh::conformance;
  testing::InitGoogleMock(&argc, argv);
  NcclDouble::Get().reads_early = argc > 1 && std::strcmp(argv[1], "early") == 0;
  auto mpi = gradmesh::comm::StartMpi().value();
  const auto nccl = gradmesh::comm::StartNccl(*mpi, absl::Minutes(4)).value();
  conformance::hosts = mpi.get();
  conformance::world = nccl.get();
  const bool passed = RUN_ALL_TESTS() == 0 && nccl->Close().ok();
  mpi.reset();
  gradmesh::comm::StopMpi();
  return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
