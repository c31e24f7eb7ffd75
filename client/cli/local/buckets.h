// Checks of the buckets that a user names. A running job retries when a store does not answer, and
// takes a missing bucket for a missing file, so commands make these checks first.

#ifndef GRADMESH_CLIENT_CLI_LOCAL_BUCKETS_H_
#define GRADMESH_CLIENT_CLI_LOCAL_BUCKETS_H_

#include <string>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::cli {

// Returns INVALID_ARGUMENT if the bucket of a URL does not exist or refuses access, and an outage
// if its store does not answer. A missing object passes, and so does any path on a disk.
absl::Status CheckBucket(const std::string& path);

// Checks each bucket from which `job` reads. An error is marked with the field that names it.
absl::Status CheckBucketsOf(const v1::JobSpec& job);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_LOCAL_BUCKETS_H_
