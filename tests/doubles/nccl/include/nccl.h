#ifndef GRADMESH_TESTS_DOUBLES_NCCL_INCLUDE_NCCL_H_
#define GRADMESH_TESTS_DOUBLES_NCCL_INCLUDE_NCCL_H_

// A double of the part of NCCL that gradmesh calls. Its ranks are those of an MPI launch. Where
// real NCCL would hang or corrupt memory, it gives an error that names the broken rule. Its
// communicators are blocking, and it has no ncclCommAbort, which is not safe on those.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

// NOLINTBEGIN(readability-identifier-naming)
enum ncclResult_t {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError
};
enum ncclDataType_t { ncclUint8, ncclInt64, ncclFloat32, ncclFloat64 };
enum ncclRedOp_t { ncclSum, ncclMax };
struct ncclUniqueId {
  char internal[128];
};
struct ncclConfig_t;
using ncclComm_t = struct ncclComm*;
// NOLINTEND(readability-identifier-naming)

const char* ncclGetErrorString(ncclResult_t result);
const char* ncclGetLastError(ncclComm_t comm);

ncclResult_t ncclGetVersion(int* version);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part,
                           ncclConfig_t* config);
ncclResult_t ncclCommCount(ncclComm_t comm, int* size);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);

ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

// The settings and counters of the double, which tests can change and read.
struct NcclDouble {
  enum class Fault {
    kNone,
    kNetworkError,  // An operation never ends, and its communicator reports an error.
    kSilentStall,   // An operation never ends, and nothing reports an error.
    kFailedLaunch,  // The call fails, as it does after a device-side assert.
  };

  static NcclDouble& Get();
  // Ends the operations that a fault has left on the GPU, as the end of their process would.
  void EndStuckOperations();

  // An operation writes its results as late as its stream allows. It reads its inputs as early, or
  // as late too; but then a rank that waits for it also waits for the other ranks' hosts.
  bool reads_early = true;
  // The fault applies to the next call, and is reset when it has fired.
  Fault fault = Fault::kNone;
  int open_communicators = 0;
  int version = 22809;
  // If set, this runs inside each call in which real NCCL may block until other ranks make theirs.
  std::function<void()> while_blocked;
  // This counts the bytes that have entered this rank's host through this rank, in operations that
  // only copy. A rank's host is its NCCL_HOSTID when the communicator is made, or else its
  // hostname.
  int64_t bytes_from_other_hosts = 0;
};

#endif  // GRADMESH_TESTS_DOUBLES_NCCL_INCLUDE_NCCL_H_
