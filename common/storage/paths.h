// Paths of files. A path is either one of this host, or the URL s3://BUCKET/KEY of an object. None
// of these functions touches any storage.

#ifndef GRADMESH_COMMON_STORAGE_PATHS_H_
#define GRADMESH_COMMON_STORAGE_PATHS_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace gradmesh {

inline constexpr std::string_view kS3Scheme = "s3://";

inline bool IsUrl(std::string_view path) { return path.starts_with(kS3Scheme); }
inline bool IsAbsolute(std::string_view path) { return path.starts_with('/') || IsUrl(path); }

// Checks a path from a user. Returns INVALID_ARGUMENT for a URL that gradmesh cannot use, such as
// gs://bucket/run, which the operating system would take for a relative path.
absl::Status CheckPath(std::string_view path);

// Checks a path that must be on a disk, and so refuses s3:// too.
absl::Status CheckIsNoUrl(std::string_view path);

std::string JoinPath(std::string_view directory, std::string_view name);

// Returns what follows the last slash.
inline std::string FileName(std::string_view path) {
  return std::string(path.substr(path.rfind('/') + 1));
}

// Returns the name of a file, or of a folder whose path may end in a slash.
inline std::string LastPart(std::string_view path) {
  return FileName(path.substr(0, path.size() - (path.ends_with('/') ? 1 : 0)));
}

// Returns what comes before the last slash: "/" for a file in the root, and "." if there is none.
inline std::string ParentOf(std::string_view path) {
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(path.substr(0, slash == 0 ? 1 : slash));
}

// Returns whether `path` is `folder` or lies in it. Neither may contain "." or "..".
bool IsInside(std::string_view path, std::string_view folder);

// Removes ".", ".." and repeated slashes from a path, without following links.
std::string NormalPath(std::string_view path);

// Starts a relative path in the working directory. An empty path stays empty.
std::string AbsolutePath(std::string_view path);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_PATHS_H_
