#ifndef GRADMESH_COORDINATOR_AUTH_PERMISSIONS_H_
#define GRADMESH_COORDINATOR_AUTH_PERMISSIONS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/storage/mount_guard.h"
#include "gradmesh/v1/cluster.pb.h"

// These pure functions decide what an account may do to jobs, and which files its jobs may read.
namespace gradmesh::coordinator {

// These two return PERMISSION_DENIED if the caller may not.
absl::Status CheckMayRead(const v1::Account& caller, const v1::Job& job);
absl::Status CheckMayChange(const v1::Account& caller, const v1::Job& job);
// Checks the job's priority and its number of ranks against its owner's limits.
absl::Status CheckEntitled(const v1::Account& owner, const v1::JobSpec& spec);

// Checks the names in a job's `shared_with`.
absl::Status CheckSharedWith(const google::protobuf::RepeatedPtrField<std::string>& accounts);

// Returns the whole job if the caller may read it, and else only what the queue shows to everyone.
v1::Job AsSeenBy(const v1::Account& caller, v1::Job job);

// Says where on the workers' file systems jobs may read.
struct FileRules {
  // If this is false, jobs may read whatever the workers can.
  bool confines = false;
  // Jobs may read in these folders. "{user}" in a path stands for the name of the job's owner.
  std::vector<std::string> roots;
  // The cluster's own files stay hidden, even if they lie in a root.
  std::vector<std::string> hidden;
  // These files show that the storage is mounted.
  Markers markers;
};

// Returns what every job of this owner may read.
v1::FileAccess AccessOf(const FileRules& rules, const std::string& owner);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_AUTH_PERMISSIONS_H_
