#ifndef GRADMESH_COORDINATOR_AUTH_CLUSTER_FILES_H_
#define GRADMESH_COORDINATOR_AUTH_CLUSTER_FILES_H_

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/status.h"

// These functions keep the cluster's own files from jobs and from other Unix users.
namespace gradmesh::coordinator {

// Returns the paths in which a job could find the daemons' AWS credentials. The workers are taken
// to keep theirs at the same paths as this process.
std::vector<std::string> PathsOfCredentials();

// Returns the roots as absolute paths. A client may name a file with or without resolving symbolic
// links, so a root that has one is returned in both forms.
std::vector<std::string> FormsOfRoots(const std::vector<std::string>& roots);

struct ClusterFiles {
  std::string storage;
  std::string database;
  std::string cache;
  // These are all of the coordinator's own files and folders, with the three above.
  std::vector<std::string> all;
  std::string accounts;  // This may be empty.
};

// Takes the permissions in `mask` from the cluster's files, which may have been made under a wider
// umask. The storage folder itself and a cache elsewhere may hold other things, so only gradmesh's
// entries in them change. The storage must be mounted. A bucket is left to its own policy.
absl::Status CloseToOtherUsers(const ClusterFiles& files, mode_t mask);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_AUTH_CLUSTER_FILES_H_
