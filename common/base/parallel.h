#ifndef GRADMESH_COMMON_BASE_PARALLEL_H_
#define GRADMESH_COMMON_BASE_PARALLEL_H_

#include <algorithm>
#include <future>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/status.h"

namespace gradmesh {

// Calls `work` with each index below `count`, on up to `threads` threads that include the caller's.
// Each call of ForEachInParallel starts new threads, so `work` should take long, as a request to
// a store does. A thread stops at its first error, and one of those errors is returned.
inline absl::Status ForEachInParallel(size_t count, size_t threads,
                                      absl::FunctionRef<absl::Status(size_t)> work) {
  const auto do_share = [&](size_t first) {
    for (size_t i = first; i < count; i += threads) GM_RETURN_IF_ERROR(work(i));
    return absl::OkStatus();
  };
  std::vector<std::future<absl::Status>> others;
  for (size_t first = 1; first < std::min(count, threads); ++first) {
    others.push_back(std::async(std::launch::async, do_share, first));
  }
  absl::Status status = do_share(0);
  for (std::future<absl::Status>& other : others) status.Update(other.get());
  return status;
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_PARALLEL_H_
