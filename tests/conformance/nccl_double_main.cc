// Runs the suite on the NCCL double, and tests what only a double can show. With the argument
// "early", operations read their inputs as early as they may, and else as late.

#include <nccl.h>

#include <cstring>

#include "tests/conformance/communicator_suite.h"
#include "tests/conformance/memory.h"
#include "tests/unit/status_matchers.h"
#include "worker/comm/mpi/mpi_communicator.h"
#include "worker/comm/nccl/lane.h"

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
    EXPECT_EQ(state_.open_communicators, open_before_);
  }

  absl::Status SumAndAwait(comm::Communicator& group, int64_t count = 4) {
    const absl::Status status = group.AllReduce(TestStream(), data_.data(), count,
                                                comm::Type::kFloat32, comm::Reduction::kSum);
    return status.ok() ? group.Await([] { return cudaStreamQuery(CudaStream()) == cudaSuccess; })
                       : status;
  }

  NcclDouble& state_ = NcclDouble::Get();
  const int open_before_ = state_.open_communicators;
  const Array<float> data_{std::vector<float>(8)};
  std::unique_ptr<comm::Communicator> nccl_ = comm::StartNccl(*hosts, absl::Minutes(4)).value();
};

TEST_F(NcclFaults, ANetworkErrorAbortsAllCommunicatorsAndStays) {
  const auto part = nccl_->Split(0).value();
  state_.fault = Fault::kNetworkError;
  EXPECT_THAT(SumAndAwait(*part), FailsWith(StatusCode::kAborted, "network error"));
  EXPECT_THAT(SumAndAwait(*nccl_), FailsWith(StatusCode::kAborted, "network error"));
}

TEST_F(NcclFaults, AWaitForWhatNeverEndsGivesUp) {
  ASSERT_THAT(nccl_->Close(), IsOk());
  for (const Fault fault : {Fault::kSilentStall, Fault::kStuckCall}) {
    const auto alone =
        comm::StartNccl(comm::NewNcclId().value(), 0, 1, absl::Milliseconds(500)).value();
    state_.fault = fault;
    EXPECT_THAT(SumAndAwait(*alone), FailsWith(StatusCode::kDeadlineExceeded, "after 500ms"));
  }
  state_.fault = Fault::kStuckCall;
  EXPECT_THAT(comm::StartNccl(comm::NewNcclId().value(), 0, 1, absl::Milliseconds(10)),
              FailsWith(StatusCode::kDeadlineExceeded, "gave up"));
}

TEST_F(NcclFaults, OnlyACommunicatorThatWasNotClosedIsAborted) {
  const int before = state_.aborts;
  EXPECT_THAT(nccl_->Split(0).value()->Close(), IsOk());
  EXPECT_EQ(state_.aborts, before);
  nccl_.reset();
  EXPECT_EQ(state_.aborts, before + 1);
}

TEST_F(NcclFaults, ThePulseTellsAGpuThatComputesFromOneThatWaits) {
  bool has_computed = false;
  CudaStream()->AddUntilTrue([&] { return has_computed; });
  state_.fault = Fault::kSilentStall;
  ASSERT_THAT(nccl_->StartSum(TestStream(), data_.data(), 4, comm::Type::kFloat32, false), IsOk());
  EXPECT_FALSE(comm::Pulse::Get().Read().is_waiting);
  has_computed = true;
  cudaStreamSynchronize(CudaStream());
  EXPECT_TRUE(comm::Pulse::Get().Read().is_waiting);
  nccl_.reset();
}

// The rest show that the double would notice if the communicator broke a rule.
TEST_F(NcclFaults, UnequalCountsAreNoticed) {
  const absl::Status status = SumAndAwait(*nccl_, hosts->rank() == 0 ? 3 : 4);
  EXPECT_EQ(status.ok(), hosts->size() == 1) << status;
  nccl_.reset();
}

TEST_F(NcclFaults, AnotherOrderAcrossCommunicatorsIsNoticed) {
  const auto other = nccl_->Split(0).value();
  const absl::Status status = SumAndAwait(hosts->rank() == 0 ? *nccl_ : *other);
  EXPECT_EQ(status.ok(), hosts->size() == 1) << status;
  nccl_.reset();
}

TEST_F(NcclFaults, CallsOutOfTurnAreRefused) {
  nccl_.reset();
  const auto lane = comm::Lane::Create(absl::Minutes(4)).value();
  ncclComm_t comm = lane->Open(comm::NewNcclId().value(), 0, 1).value();
  float* const data = data_.data();
  const auto sum = [&](float* out) {
    return ncclAllReduce(data, out, 4, ncclFloat32, ncclSum, comm, CudaStream());
  };
  EXPECT_EQ(ncclSend(data, 1, ncclFloat32, 0, comm, CudaStream()), ncclInvalidUsage);
  EXPECT_EQ(sum(data + 1), ncclInvalidArgument);
  EXPECT_EQ(sum(data), ncclInProgress);
  EXPECT_EQ(sum(data), ncclInvalidArgument);
  EXPECT_EQ(ncclCommDestroy(comm), ncclInvalidUsage);
  EXPECT_FALSE(lane->AbortUnlessOk(absl::CancelledError()).ok());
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
