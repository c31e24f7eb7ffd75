#ifndef GRADMESH_TESTS_DOUBLES_NCCL_TRANSFER_H_
#define GRADMESH_TESTS_DOUBLES_NCCL_TRANSFER_H_

#include <nccl.h>

#include <string>
#include <vector>

// Moves the data of the NCCL double's operations, over MPI.
namespace gradmesh::doubles {

struct Operation {
  enum Kind { kAllReduce, kReduce, kReduceScatter, kAllGather, kBroadcast, kSend, kReceive };

  int64_t bytes() const;
  // Returns whether the buffers are apart, or overlap in the one way that NCCL allows.
  bool HasLegalBuffers(int rank, int size) const;

  Kind kind;
  const void* send;
  void* receive;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int peer = -1;  // In a broadcast or a reduction, this is the root.
};

struct Members {
  // All members must call this together. `id` is what NewId gave on one of them.
  static Members Meet(const ncclUniqueId& id, int rank, int size);
  static ncclUniqueId NewId();
  // Returns the members that give the same `color` in the split with this `number`. All members
  // must call this together.
  Members Split(int number, int color) const;

  std::string name;
  int rank;
  std::vector<int> mpi_ranks;
  // Each member has a hash of its host's name.
  std::vector<size_t> hosts;
};

// Runs a group of operations: reads their inputs now, and queues the writing of their results on
// `writes`. Each message describes its operation, and two processes keep one order of messages for
// all their communicators. Returns how the ranks' calls disagree, or an empty string.
std::string Transfer(const Members& members, const std::vector<Operation>& group, Queue& writes);

}  // namespace gradmesh::doubles

#endif  // GRADMESH_TESTS_DOUBLES_NCCL_TRANSFER_H_
