#ifndef GRADMESH_COORDINATOR_PERMISSIONS_H_
#define GRADMESH_COORDINATOR_PERMISSIONS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradmesh/v1/cluster.pb.h"

// What an account may do to jobs, and its jobs to files.
namespace gradmesh::coordinator {

// These give PERMISSION_DENIED.
absl::Status CheckMayRead(const v1::Account& caller, const v1::Job& job);
absl::Status CheckMayChange(const v1::Account& caller, const v1::Job& job);
// A job's priority and size.
absl::Status CheckEntitled(const v1::Account& owner, const v1::JobSpec& spec);

absl::Status CheckSharedWith(const google::protobuf::RepeatedPtrField<std::string>& accounts);

// All of the job, or only what the queue shows to everyone.
v1::Job AsSeenBy(const v1::Account& caller, v1::Job job);

struct FileRules {
  bool confines = false;
  // "{user}" in one stands for the name of the job's owner.
  std::vector<std::string> roots;
  // The cluster's own folders, even if they lie in a root.
  std::vector<std::string> hidden;
};

v1::FileAccess AccessOf(const FileRules& rules, const std::string& owner);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERMISSIONS_H_
