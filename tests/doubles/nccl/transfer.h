#ifndef GRADMESH_TESTS_DOUBLES_NCCL_TRANSFER_H_
#define GRADMESH_TESTS_DOUBLES_NCCL_TRANSFER_H_

#include <nccl.h>

#include <string>
#include <vector>

// What the NCCL double does when a group of operations runs.
namespace gradmesh::doubles {

struct Operation {
  enum Kind { kAllReduce, kReduce, kReduceScatter, kAllGather, kBroadcast, kSend, kReceive };

  int64_t bytes() const;
  // Whether the buffers are apart, or overlap in the one way that NCCL allows.
  bool HasLegalBuffers(int rank, int size) const;

  Kind kind;
  const void* send;
  void* receive;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int peer = -1;  // Or root.
};

struct Members {
  // Collective. `id` is what NewId gave on one of the members.
  static Members Meet(const ncclUniqueId& id, int rank, int size);
  static ncclUniqueId NewId();
  // Collective. Returns the members that give the same `color` in the split with this `number`.
  Members Split(int number, int color) const;

  std::string name;
  int rank;
  std::vector<int> mpi_ranks;
  // For each member, a hash of its host's name.
  std::vector<size_t> hosts;
};

// Each transfer carries a description of its operation, in one order between two processes for all
// their communicators. It reads the inputs, and adds the writing of the results to
// `writes`. Returns how the ranks disagree, or nothing.
std::string Transfer(const Members& members, const std::vector<Operation>& group, Queue& writes);

}  // namespace gradmesh::doubles

#endif  // GRADMESH_TESTS_DOUBLES_NCCL_TRANSFER_H_
