// The calls of the NCCL double, and the rules that they enforce.

#include <nccl.h>

#include <algorithm>
#include <climits>
#include <utility>

#include "absl/log/absl_check.h"
#include "tests/doubles/nccl/transfer.h"

using gradmesh::doubles::Members;
using gradmesh::doubles::Operation;
using gradmesh::doubles::Queue;
using Fault = NcclDouble::Fault;

// It is never freed, so that a late use is caught.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  Members members;
  ncclResult_t error = ncclSuccess;
  // What a call that is in progress will do, after so many more polls.
  std::function<void()> pending;
  int polls = 0;
  Queue::Mark last_operation;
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
// Of any communicator.
Queue::Mark last_operation;

ncclResult_t Refuse(ncclResult_t result, std::string rule) {
  last_error = std::move(rule);
  return result;
}

ncclResult_t CheckReady(ncclComm_t comm) {
  ABSL_CHECK(!comm->is_gone) << "a communicator was used after its end";
  if (comm->pending) return Refuse(ncclInvalidArgument, "the call before is still in progress");
  return comm->error;
}

ncclResult_t Later(ncclComm_t comm, std::function<void()> work) {
  Fault& fault = NcclDouble::Get().fault;
  comm->pending = std::move(work);
  comm->polls = fault == Fault::kStuckCall ? INT_MAX : 3;
  if (fault == Fault::kStuckCall) fault = Fault::kNone;
  return ncclInProgress;
}

void Enqueue(const Group& ended) {
  ncclComm_t comm = ended.comm;
  const Fault fault = std::exchange(NcclDouble::Get().fault, Fault::kNone);
  const auto writes = std::make_shared<Queue>();
  ended.stream->AddUntilTrue(
      [comm, fault, writes, before = last_operation, operations = ended.operations] {
        if (comm->is_gone) return true;
        if (fault == Fault::kNetworkError) {
          comm->error = Refuse(ncclRemoteError, "an injected fault");
        }
        if (fault != Fault::kNone) return false;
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

void End(ncclComm_t comm) {
  ABSL_CHECK(!std::exchange(comm->is_gone, true)) << "a communicator was ended twice";
  --NcclDouble::Get().open_communicators;
}

}  // namespace

NcclDouble& NcclDouble::Get() {
  static NcclDouble state;
  return state;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = Members::NewId();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0) {
    return Refuse(ncclInvalidUsage, "a blocking communicator cannot be aborted");
  }
  ncclComm_t made = *comm = new ncclComm;
  ++NcclDouble::Get().open_communicators;
  return Later(made, [=] { made->members = Members::Meet(id, rank, size); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  ABSL_CHECK(!comm->is_gone) << "a communicator was polled after its end";
  if (comm->pending && --comm->polls == 0) std::exchange(comm->pending, nullptr)();
  *state = comm->pending ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (const ncclResult_t result = CheckReady(comm); result != ncclSuccess) return result;
  return Later(comm, [comm] { comm->is_finalized = comm->last_operation.Reach(); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->is_finalized) return Refuse(ncclInvalidUsage, "destroying before finalizing blocks");
  End(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  End(comm);
  comm->last_operation.Reach();
  last_operation = {};
  ++NcclDouble::Get().aborts;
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
  return Later(ended.comm, [ended] { Enqueue(ended); });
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

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Post({Operation::kSend, send, nullptr, count, type, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Post({Operation::kReceive, nullptr, receive, count, type, ncclSum, peer}, comm, stream);
}
