#ifndef GRADMESH_WORKER_COMM_MPI_CHANNEL_H_
#define GRADMESH_WORKER_COMM_MPI_CHANNEL_H_

#include <mpi.h>

#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/comm/communicator.h"

namespace gradmesh::comm {

// Turns an MPI error code into ABORTED.
absl::Status CheckMpi(int code, std::string_view call);

// Blocking collectives on one MPI communicator, for use by one thread. They are built from sends
// and receives, because MPI's own collectives count in `int` and promise no order of summing.
// Communicator documents the arguments.
class Channel {
 public:
  // In a group of up to this size, each rank sends its terms straight to the rank that sums them,
  // in the order of the ranks. A larger group sums along a ring, or small arrays in a tree.
  static constexpr int kMostDirectRanks = 8;

  Channel(MPI_Comm comm, std::shared_ptr<Traffic> traffic);

  MPI_Comm comm() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::shared_ptr<Traffic>& traffic() const { return traffic_; }

  absl::Status AllToAll(const void* send, std::span<const Range> to, void* receive,
                        std::span<const Range> from);
  // `receive` may be this rank's share of `send`.
  absl::Status ReduceScatter(const void* send, std::span<const Range> shares, void* receive,
                             Type type, Reduction reduction);
  // Reduces in place. Only this rank's EvenShare of `data` gets its result.
  absl::Status ReduceEvenShares(void* data, int64_t count, Type type, Reduction reduction);
  absl::Status AllReduce(void* data, int64_t count, Type type, Reduction reduction);

 private:
  // Returns the rank that is `distance` places further along the ring.
  int Peer(int distance) const { return (rank_ + size_ + distance) % size_; }

  absl::Status StartSending(int peer, const char* data, Range bytes);
  absl::Status StartReceiving(int peer, char* data, Range bytes);
  absl::Status Start(int peer, Range bytes,
                     absl::FunctionRef<int(int64_t, int, MPI_Request*)> start);
  absl::Status AwaitRequests();
  // Sends to the next rank of the ring, and receives from the one before.
  absl::Status PassOn(const char* send, Range to, char* receive, Range from);

  // These two leave the result for this rank's bytes of `to` at the start of `terms_`.
  absl::Status ReduceDirectly(const char* send, std::span<const Range> to, Type type,
                              Reduction reduction);
  absl::Status ReduceAlongRing(const char* send, std::span<const Range> to, Type type,
                               Reduction reduction);
  absl::Status ReduceInTree(char* data, int64_t bytes, Type type, Reduction reduction);

  MPI_Comm comm_;
  std::shared_ptr<Traffic> traffic_;
  int rank_ = 0;
  int size_ = 1;
  std::vector<int> world_ranks_;
  // These describe the current collective: its transfers, the peer of each, and room for the
  // indices of those that have ended.
  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;
  std::vector<int> ended_;
  std::vector<char> terms_;
};

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_MPI_CHANNEL_H_
