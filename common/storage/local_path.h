// Checks that a path from a user names a file and not an object store.

#ifndef GRADMESH_COMMON_STORAGE_LOCAL_PATH_H_
#define GRADMESH_COMMON_STORAGE_LOCAL_PATH_H_

#include <string_view>

#include "absl/status/status.h"

namespace gradmesh {

// Returns INVALID_ARGUMENT for a URL such as s3://bucket/run, which the operating system would take
// for a relative path. Path libraries collapse the two slashes, so s3:/bucket is refused too.
absl::Status CheckIsNoUrl(std::string_view path);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_LOCAL_PATH_H_
