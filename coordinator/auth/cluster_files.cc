#include "coordinator/auth/cluster_files.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/file_system.h"
#include "common/system/security/private_files.h"
#include "re2/re2.h"

namespace gradmesh::coordinator {
namespace {

// Closes the entries of a cache, which lie in `folder` or up to `depth` folders below it.
absl::Status CloseCacheEntries(const std::string& folder, int depth, mode_t mask) {
  static const LazyRE2 entry = {R"([0-9a-f]{32}(-[0-9a-f]{16}|\.draft-\d+)?)"};
  // A folder in which this user cannot write has no entries of this cluster.
  if (access(folder.c_str(), R_OK | W_OK | X_OK) != 0) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const auto names, ListIfExists(LocalFileSystem(), folder));
  for (const std::string& name : names) {
    const std::string path = JoinPath(folder, name);
    if (std::error_code error; std::filesystem::is_symlink(path, error)) continue;
    if (RE2::FullMatch(name, *entry)) {
      GM_RETURN_IF_ERROR(Withhold(mask, path));
    } else if (depth > 0) {
      GM_RETURN_IF_ERROR(CloseCacheEntries(path, depth - 1, mask));
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> PathsOfCredentials() {
  // This folder shows the environment of each process.
  std::vector<std::string> paths = {"/proc"};
  for (const auto& [variable, below] : {std::pair{"HOME", "/.aws"},
                                        {"AWS_SHARED_CREDENTIALS_FILE", ""},
                                        {"AWS_CONFIG_FILE", ""},
                                        {"AWS_WEB_IDENTITY_TOKEN_FILE", ""},
                                        {"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", ""}}) {
    const char* const value = std::getenv(variable);
    if (value == nullptr || *value == '\0' || !IsUtf8(value)) continue;
    paths.push_back(NormalPath(AbsolutePath(absl::StrCat(value, below))));
  }
  return paths;
}

std::vector<std::string> FormsOfRoots(const std::vector<std::string>& roots) {
  std::vector<std::string> forms;
  for (const std::string& root : roots) {
    if (root.empty()) continue;
    forms.push_back(NormalPath(AbsolutePath(root)));
    if (IsUrl(root)) continue;
    std::error_code error;
    const std::string real = std::filesystem::weakly_canonical(AbsolutePath(root), error);
    if (!real.empty() && real != forms.back()) forms.push_back(real);
  }
  return forms;
}

absl::Status CloseToOtherUsers(const ClusterFiles& files, mode_t mask) {
  const bool has_own_cache = files.cache == JoinPath(files.storage, "cache");
  for (const std::string& path : files.all) {
    if (IsUrl(path) || path == files.storage || (path == files.cache && !has_own_cache)) continue;
    // A default ACL overrides the umask, so the storage's folders are made here and then closed. A
    // full disk must not keep the coordinator from starting.
    const bool is_folder =
        !path.starts_with(files.database) && FileName(path).find('.') == std::string::npos;
    if (is_folder && path == JoinPath(files.storage, FileName(path))) {
      LocalFileSystem().MakeDirectories(path).IgnoreError();
    }
    GM_RETURN_IF_ERROR(Withhold(mask, path));
  }
  if (!files.accounts.empty()) GM_RETURN_IF_ERROR(Withhold(mask, files.accounts));
  // On a cluster with accounts, each account has its own folder of entries.
  return has_own_cache || IsUrl(files.cache) ? absl::OkStatus()
                                             : CloseCacheEntries(files.cache, /*depth=*/1, mask);
}

}  // namespace gradmesh::coordinator
