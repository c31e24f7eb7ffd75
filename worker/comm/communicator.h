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

// Of one process, over a communicator and all that were split from it.
struct Traffic {
  std::atomic<int64_t> bytes_sent = 0;
};

// A group of ranks that exchange data. All members make the same calls in the same order, from one
// thread. Shares may be uneven or empty, and larger than 2 GiB. A reduction gives every rank the
// same bits, and the same again next time. After an error the communicator is of no further use;
// ABORTED means that an exchange has failed, most often because another rank has.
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

  // These two run beside the work that follows, other calls included. Leave their memory alone
  // until FinishStarted, after which `stream` sees all the results.
  // A sum in place. If `scattered`, each rank gets only its EvenShare of it.
  virtual absl::Status StartSum(Stream stream, void* data, int64_t count, Type type,
                                bool scattered) = 0;
  // An AllGather in place.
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

  // The way for the host to wait for a stream that has exchanges on it. After a failure those may
  // never end, so this watches for errors between its calls of `is_done`.
  virtual absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> is_done) = 0;

  // Ends it in good order, once all that was asked of it is done. A rank that has failed must not
  // call this, since it may wait for the others.
  virtual absl::Status Close() = 0;
};

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_COMMUNICATOR_H_
