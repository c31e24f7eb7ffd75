#ifndef GRADMESH_WORKER_COMM_NCCL_LOG_H_
#define GRADMESH_WORKER_COMM_NCCL_LOG_H_

#include <fstream>
#include <ostream>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace gradmesh::comm {

// Follows NCCL's debug log, which is the only place where NCCL names the transports that it has
// chosen. It is thread-safe.
class NcclLog {
 public:
  // NCCL has one log for each process.
  static NcclLog& Get();

  NcclLog() = default;
  NcclLog(const NcclLog&) = delete;
  NcclLog& operator=(const NcclLog&) = delete;
  ~NcclLog();

  // Has NCCL log its connections to `path`, and copies its warnings from there to `warnings`. Call
  // it once, before the first call to NCCL, which reads its settings only then.
  //
  // A log that the user has asked for stays as it is. With NCCL_DEBUG=INFO it is read from
  // `standard_output`, the file that takes the process's output. With NCCL_DEBUG_FILE it is not
  // read.
  void Start(const std::string& path, const std::string& standard_output, std::ostream& warnings);

  // Reads the lines that are new. A thread also does that every second, so that the warnings of a
  // rank that hangs are copied too.
  void CatchUp();
  // Returns the sorted names of the transports so far, such as "P2P" or "NET/IB/GDRDMA". NCCL
  // connects two ranks when an operation first needs them, so the list may grow.
  std::vector<std::string> Transports();

 private:
  void Follow();
  void ReadNewLines() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::string path_ ABSL_GUARDED_BY(mutex_);
  // The stream for warnings is null if the user sees NCCL's warnings without a copy.
  std::ostream* warnings_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::ifstream file_ ABSL_GUARDED_BY(mutex_);
  // This holds the start of a line whose end has not been written yet.
  std::string unfinished_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> transports_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread follower_;
};

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_NCCL_LOG_H_
