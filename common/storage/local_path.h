#ifndef GRADMESH_COMMON_STORAGE_LOCAL_PATH_H_
#define GRADMESH_COMMON_STORAGE_LOCAL_PATH_H_

#include <string_view>

#include "absl/status/status.h"

namespace gradmesh {

// INVALID_ARGUMENT for a URL such as s3://bucket/run, which the system would take for a relative
// path. Path libraries leave only one of its two slashes, so that form is refused too.
absl::Status CheckIsNoUrl(std::string_view path);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_LOCAL_PATH_H_
