#ifndef GRADMESH_CLIENT_CLI_LOCAL_RUN_DIRECTORY_H_
#define GRADMESH_CLIENT_CLI_LOCAL_RUN_DIRECTORY_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::cli {

// The output folder of one `gradmesh run`, locked against other runs while this object lives.
class RunDirectory {
 public:
  // Creates and locks the folder `path`, or if that is empty, a new one under runs/. A folder that
  // holds an earlier run is refused unless `resume` is set, which makes the job's last folder under
  // runs/ the default. A folder in which the job would overwrite another program's files is always
  // refused.
  static absl::StatusOr<std::unique_ptr<RunDirectory>> Claim(const std::string& path,
                                                             const v1::JobSpec& job, bool resume);

  RunDirectory(const RunDirectory&) = delete;
  RunDirectory& operator=(const RunDirectory&) = delete;
  // Removes the logs of a run that never took a step, so that the same command works once the user
  // has fixed the job.
  ~RunDirectory();

  const std::string& path() const { return path_; }
  // Keeps the logs even if no step was taken, as when an error message refers to them.
  void Keep() { keep_ = true; }

 private:
  RunDirectory(std::string path, int lock, bool is_new)
      : path_(std::move(path)), lock_(lock), is_new_(is_new) {}

  static absl::StatusOr<std::unique_ptr<RunDirectory>> TryToClaim(const std::string& path,
                                                                  const v1::JobSpec& job,
                                                                  bool resume);

  const std::string path_;
  const int lock_;
  const bool is_new_;
  bool keep_ = false;
};

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_LOCAL_RUN_DIRECTORY_H_
