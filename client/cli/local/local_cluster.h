#ifndef GRADMESH_CLIENT_CLI_LOCAL_LOCAL_CLUSTER_H_
#define GRADMESH_CLIENT_CLI_LOCAL_LOCAL_CLUSTER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/system/process/process.h"
#include "common/system/process/scratch_directory.h"

namespace gradmesh::cli {

// A coordinator and a worker for one job. They talk over a socket that only this user can reach,
// and stop when this object goes, or this process does.
class LocalCluster {
 public:
  // Returns once the coordinator is listening. With no `job_directory`, the job's files are not
  // kept. With 0 `slots`, the worker has one for each GPU, or else for each core.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(int slots,
                                                             const std::string& job_directory,
                                                             bool keeps_prepared_data = true);
  ~LocalCluster();

  std::string address() const { return "unix:" + Path("coordinator.socket"); }

  // An error if a daemon has ended; and for the second, also if the user has asked to stop.
  absl::Status CheckDaemons() const;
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
