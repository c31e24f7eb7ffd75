#ifndef GRADMESH_CLIENT_CLI_LOCAL_LOCAL_CLUSTER_H_
#define GRADMESH_CLIENT_CLI_LOCAL_LOCAL_CLUSTER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/system/process/process.h"
#include "common/system/process/scratch_directory.h"

namespace gradmesh::cli {

// A private coordinator and worker, which run one job on this host. They talk over a Unix socket
// that only this user can reach, and stop when this object is destroyed or this process exits.
class LocalCluster {
 public:
  // Starts both daemons, and returns once the coordinator is listening. If `job_directory` is
  // empty, the job's files are deleted with the cluster. If `slots` is 0, the worker has one slot
  // per GPU, or else one per core.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(int slots,
                                                             const std::string& job_directory,
                                                             bool keeps_prepared_data = true);
  ~LocalCluster();

  std::string address() const { return "unix:" + Path("coordinator.socket"); }

  // Fails if a daemon has exited. The error quotes the end of its log.
  absl::Status CheckDaemons() const;
  // Fails if a daemon has exited, or if the user has sent a stop signal such as Ctrl-C.
  absl::Status Interruption() const;

 private:
  LocalCluster() = default;

  std::string Path(std::string_view name) const;
  absl::StatusOr<std::unique_ptr<Child>> StartDaemon(std::string_view program,
                                                     std::vector<std::string> arguments) const;

  std::unique_ptr<ScratchDirectory> scratch_;
  std::unique_ptr<Child> coordinator_;
  std::unique_ptr<Child> worker_;
};

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_LOCAL_LOCAL_CLUSTER_H_
