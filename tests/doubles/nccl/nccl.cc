// The calls of the NCCL double, and the rules that they enforce.

#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "absl/log/absl_check.h"
#include "tests/doubles/nccl/debug_log.h"
#include "tests/doubles/nccl/transfer.h"

using gradmesh::doubles::Members;
using gradmesh::doubles::Operation;
using gradmesh::doubles::Queue;
using Fault = NcclDouble::Fault;

// A communicator is never freed, so that a use after its end is caught.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  Members members;
  ncclResult_t error = ncclSuccess;
  Queue::Mark last_operation;
  int splits = 0;
  bool is_connected = false;
  bool is_finalized = false;
  bool is_gone = false;
};

namespace {

struct Group {
  int depth = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Operation> operations;
};

Group group;
std::string last_error;
// This marks the last operation of any communicator.
Queue::Mark last_operation;
// An operation with a fault is stuck until this changes.
int releases = 0;

ncclResult_t Refuse(ncclResult_t result, std::string rule) {
  gradmesh::doubles::LogWarning(rule);
  last_error = std::move(rule);
  return result;
}

ncclResult_t CheckReady(ncclComm_t comm) {
  ABSL_CHECK(!comm->is_gone) << "a communicator was used after its end";
  return comm->error;
}

void Block() {
  if (NcclDouble::Get().while_blocked) NcclDouble::Get().while_blocked();
}

ncclComm_t NewCommunicator(Members members) {
  ++NcclDouble::Get().open_communicators;
  return new ncclComm{std::move(members)};
}

void Enqueue(const Group& ended, Fault fault) {
  ncclComm_t comm = ended.comm;
  const auto writes = std::make_shared<Queue>();
  ended.stream->AddUntilTrue([comm, fault, writes, before = last_operation,
                              operations = ended.operations, then = releases] {
    if (fault == Fault::kNetworkError && comm->error == ncclSuccess) {
      comm->error = Refuse(ncclRemoteError, "an injected fault");
    }
    if (fault != Fault::kNone) return releases != then;
    std::string broken_rule = Transfer(comm->members, operations, *writes);
    if (!before.HasPassed()) {
      broken_rule = "two operations on one GPU are not ordered by their streams";
    }
    if (!broken_rule.empty()) comm->error = Refuse(ncclInvalidUsage, broken_rule);
    return true;
  });
  if (NcclDouble::Get().reads_early) ended.stream->End().Reach();
  ended.stream->Add([writes] { writes->Synchronize(); });
  last_operation = comm->last_operation = ended.stream->End();
}

ncclResult_t Post(const Operation& op, ncclComm_t comm, cudaStream_t stream) {
  if (const ncclResult_t result = CheckReady(comm); result != ncclSuccess) return result;
  const bool is_pairwise = op.kind >= Operation::kSend;
  if (stream == nullptr || comm->is_finalized) {
    return Refuse(ncclInvalidArgument, "no stream, or finalized");
  }
  if (is_pairwise && group.depth == 0) {
    return Refuse(ncclInvalidUsage, "a send or a receive outside a group can deadlock");
  }
  if (!op.HasLegalBuffers(comm->members.rank, static_cast<int>(comm->members.mpi_ranks.size()))) {
    return Refuse(ncclInvalidArgument, "the buffers overlap, but not in place");
  }
  if (group.comm != nullptr && (group.comm != comm || group.stream != stream)) {
    return Refuse(ncclInvalidUsage, "the double takes one communicator and stream in a group");
  }
  if (op.count == 0 && !is_pairwise) return ncclSuccess;
  ncclGroupStart();
  group.comm = comm;
  group.stream = stream;
  group.operations.push_back(op);
  return ncclGroupEnd();
}

}  // namespace

NcclDouble& NcclDouble::Get() {
  static NcclDouble state;
  return state;
}

void NcclDouble::EndStuckOperations() {
  ++releases;
  std::exchange(last_operation, {}).Reach();
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclUnhandledCudaError) return "unhandled cuda error";
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error.c_str(); }

ncclResult_t ncclGetVersion(int* version) {
  *version = NcclDouble::Get().version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = Members::NewId();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  if (const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
      blocking != nullptr && std::string_view(blocking) == "0") {
    return Refuse(ncclInvalidUsage, "a non-blocking communicator starts a thread for each group");
  }
  Block();
  *comm = NewCommunicator(Members::Meet(id, rank, size));
  return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part,
                           ncclConfig_t* /*config*/) {
  if (const ncclResult_t result = CheckReady(comm); result != ncclSuccess) return result;
  if (!comm->last_operation.HasPassed()) {
    return Refuse(ncclInvalidUsage, "a split can deadlock while an operation is outstanding");
  }
  if (color < 0 || key != 0) {
    return Refuse(ncclInvalidArgument, "the double takes only a color and the key 0");
  }
  Block();
  *part = NewCommunicator(comm->members.Split(++comm->splits, color));
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = static_cast<int>(comm->members.mpi_ranks.size());
  return CheckReady(comm);
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->members.rank;
  return CheckReady(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = CheckReady(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (const ncclResult_t result = CheckReady(comm); result != ncclSuccess) return result;
  Block();
  ABSL_CHECK(comm->last_operation.Reach()) << "finalizing would wait for ever";
  comm->is_finalized = true;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->is_finalized) return Refuse(ncclInvalidUsage, "it was not finalized");
  Block();
  ABSL_CHECK(!std::exchange(comm->is_gone, true)) << "a communicator was ended twice";
  --NcclDouble::Get().open_communicators;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return Refuse(ncclInvalidUsage, "no group is open");
  if (--group.depth > 0 || group.comm == nullptr) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  const Fault fault = std::exchange(NcclDouble::Get().fault, Fault::kNone);
  if (fault == Fault::kFailedLaunch) {
    return Refuse(ncclUnhandledCudaError, "Cuda failure 'device-side assert triggered'");
  }
  // NCCL connects ranks when an operation first needs them.
  if (!std::exchange(ended.comm->is_connected, true)) {
    Block();
    gradmesh::doubles::LogConnection(ended.comm->members);
  }
  Enqueue(ended, fault);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return Post({Operation::kAllReduce, send, receive, count, type, reduction}, comm, stream);
}

ncclResult_t ncclReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t comm, cudaStream_t stream) {
  return Post({Operation::kReduce, send, receive, count, type, reduction, root}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return Post({Operation::kReduceScatter, send, receive, count, type, reduction}, comm, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Post({Operation::kAllGather, send, receive, count, type}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return Post({Operation::kBroadcast, send, receive, count, type, ncclSum, root}, comm, stream);
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Post({Operation::kSend, send, nullptr, count, type, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Post({Operation::kReceive, nullptr, receive, count, type, ncclSum, peer}, comm, stream);
}
