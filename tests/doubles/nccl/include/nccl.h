#ifndef GRADMESH_TESTS_DOUBLES_NCCL_INCLUDE_NCCL_H_
#define GRADMESH_TESTS_DOUBLES_NCCL_INCLUDE_NCCL_H_

// A double of the part of NCCL that gradmesh calls. Its ranks are those of an MPI launch. Where
// real NCCL would hang or corrupt memory, it gives an error that names the broken rule.

#include <cuda_runtime_api.h>

// NOLINTBEGIN(readability-identifier-naming)
enum ncclResult_t {
  ncclSuccess,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress
};
enum ncclDataType_t { ncclUint8, ncclInt64, ncclFloat32, ncclFloat64 };
enum ncclRedOp_t { ncclSum, ncclMax };
struct ncclUniqueId {
  char internal[128];
};
struct ncclConfig_t {
  int blocking = 1;
};
using ncclComm_t = struct ncclComm*;
// NOLINTEND(readability-identifier-naming)
#define NCCL_CONFIG_INITIALIZER \
  {                             \
  }

const char* ncclGetErrorString(ncclResult_t result);
const char* ncclGetLastError(ncclComm_t comm);

ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);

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
ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

// What tests can set and see.
struct NcclDouble {
  enum class Fault {
    kNone,
    kNetworkError,  // An operation never ends, and its communicator reports an error.
    kSilentStall,   // It never ends.
    kStuckCall,     // A call stays in progress.
  };

  static NcclDouble& Get();

  // An operation writes its results as late as its stream allows. It reads its inputs as early, or
  // as late too; but then a rank that waits for it also waits for the other ranks' hosts.
  bool reads_early = true;
  // For the next call. It is reset when it has fired.
  Fault fault = Fault::kNone;
  int open_communicators = 0;
  int aborts = 0;
};

#endif  // GRADMESH_TESTS_DOUBLES_NCCL_INCLUDE_NCCL_H_
