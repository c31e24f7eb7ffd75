#ifndef GRADMESH_WORKER_COMM_COMMUNICATOR_H_
#define GRADMESH_WORKER_COMM_COMMUNICATOR_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include <vector>
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/box.h"
#include "common/base/stream.h"

namespace gradmesh::comm {

enum class Type { kFloat32, kFloat64, kInt64 };
enum class Reduction { kSum, kMax };

inline int64_t BytesOf(Type type) { return type == Type::kFloat32 ? 4 : 8; }

// Counts what one process has sent over a communicator and all that were split from it.
struct Traffic {
  std::atomic<int64_t> bytes_sent = 0;
};

// A process group: a set of ranks and their collectives, on MPI for host memory or NCCL for a
// GPU's. All members must make the same calls in the same order, each from one thread. Shares may
// be uneven or empty, and larger than 2 GiB. A reduction is deterministic, and gives every rank the
// same bits.
//
// After an error the communicator is of no further use. ABORTED means that a collective has failed,
// most often because another rank has.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual const Traffic& traffic() const = 0;

  // The ranks that give the same `group` form a new communicator, in their present order.
  virtual absl::StatusOr<std::unique_ptr<Communicator>> Split(int group) = 0;

  virtual absl::Status AllReduce(Stream stream, void* data, int64_t count, Type type,
                                 Reduction reduction) = 0;

  // StartSum and StartGather are asynchronous: they overlap with the work that follows, other
  // collectives included. Leave their memory alone until FinishStarted, after which `stream` sees
  // all the results.
  //
  // StartSum starts an all-reduce in place. If `scattered`, it is a reduce-scatter, and each rank
  // gets only its EvenShare of the sum.
  virtual absl::Status StartSum(Stream stream, void* data, int64_t count, Type type,
                                bool scattered) = 0;
  // Starts an all-gather in place. `shares` are in bytes.
  virtual absl::Status StartGather(Stream stream, void* data, std::span<const Range> shares) = 0;
  virtual absl::Status FinishStarted(Stream stream) = 0;

  // Rank r receives the sum of the elements shares[r] of every `send`.
  virtual absl::Status ReduceScatter(Stream stream, const void* send, std::span<const Range> shares,
                                     void* receive, Type type) = 0;

  // The bytes to[r] of `send` go to rank r, and what rank r sends lands in the bytes from[r] of
  // `receive`. Both sides must agree on each size. Ranges of `to` may overlap.
  virtual absl::Status AllToAll(Stream stream, const void* send, std::span<const Range> to,
                                void* receive, std::span<const Range> from) = 0;

  // What rank r sends lands in the bytes shares[r] of every `receive`, of which `send` may be this
  // rank's part.
  virtual absl::Status AllGather(Stream stream, const void* send, void* receive,
                                 std::span<const Range> shares) {
    return AllToAll(stream, send, std::vector(size(), Range{0, shares[rank()].size()}), receive,
                    shares);
  }

  // Blocks the host until `is_done`, and watches for errors meanwhile. Use this to wait for a
  // stream that has collectives on it, since after a failure those may never end.
  virtual absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> is_done) = 0;

  // Waits for all outstanding work, and shuts the communicator down. A rank that has failed must
  // not call this, since it may wait for the others.
  virtual absl::Status Close() = 0;
};

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_COMMUNICATOR_H_
