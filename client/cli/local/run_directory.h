#ifndef GRADMESH_CLIENT_CLI_LOCAL_RUN_DIRECTORY_H_
#define GRADMESH_CLIENT_CLI_LOCAL_RUN_DIRECTORY_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::cli {

// Refuses anything but a new or an empty folder.
absl::Status CheckIsFree(const std::string& directory);

// The folder of one `gradmesh run`, locked against other runs while this object lives.
class RunDirectory {
 public:
  // Refuses a folder that holds an earlier run. With no `path`, makes a new one under runs/.
  // To `resume`, it takes such a folder, by default the job's last, but none in which the job
  // would overwrite another program's files.
  static absl::StatusOr<std::unique_ptr<RunDirectory>> Claim(const std::string& path,
                                                             const v1::JobSpec& job, bool resume);

  RunDirectory(const RunDirectory&) = delete;
  RunDirectory& operator=(const RunDirectory&) = delete;
  // A run that never took a step leaves nothing, so the same command works once the job is mended.
  ~RunDirectory();

  const std::string& path() const { return path_; }
  // Keeps the logs in any case, because a message refers to them.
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
