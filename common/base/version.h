// The version of this release, and those of the formats that it stores.

#ifndef GRADMESH_COMMON_BASE_VERSION_H_
#define GRADMESH_COMMON_BASE_VERSION_H_

#include <string_view>

#include "common/base/status.h"

namespace gradmesh {

inline constexpr std::string_view kVersion = GRADMESH_VERSION;

// The versions of the stored formats; see docs/formats.md.
inline constexpr int kJobVersion = 2;
inline constexpr int kProgramVersion = 3;
inline constexpr int kPlanVersion = 1;
inline constexpr int kModelVersion = 2;
inline constexpr int kCheckpointVersion = 3;
inline constexpr int kPreparedDataVersion = 3;
inline constexpr int kDatabaseVersion = 3;
inline constexpr int kAccountsVersion = 1;

// Returns INVALID_ARGUMENT if a stored version is newer than the one that this release knows.
inline absl::Status CheckFormatVersion(std::string_view format, int found, int known) {
  if (found <= known) return absl::OkStatus();
  return BadInput("this ", format, " has version ", found, ", but gradmesh ", kVersion,
                  " reads only up to version ", known, "; use a newer gradmesh");
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_VERSION_H_
