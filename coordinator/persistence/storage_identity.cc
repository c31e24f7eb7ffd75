#include "coordinator/persistence/storage_identity.h"

#include <cstdlib>

#include "common/base/status.h"
#include "common/storage/job_files.h"
#include "common/system/security/digest.h"

namespace gradmesh::coordinator {
namespace {

// Returns an empty string if there is no such file.
absl::StatusOr<std::string> ReadId(FileSystem& files, const std::string& path) {
  if (path.empty()) return "";
  absl::StatusOr<std::string> id = ReadFile(files, path, /*limit=*/100);
  if (absl::IsNotFound(id.status())) return "";
  return id;
}

std::string StateFolder() {
  const char* state = std::getenv("XDG_STATE_HOME");
  if (state != nullptr && *state == '/') return JoinPath(state, "gradmesh");
  const char* home = std::getenv("HOME");
  return home != nullptr && *home == '/' ? JoinPath(home, ".local/state/gradmesh") : "";
}

}  // namespace

std::string StorageMemoPath(const std::string& storage, const std::string& accounts) {
  const std::string folder = accounts.empty() ? StateFolder() : ParentOf(accounts);
  if (IsUrl(storage) || folder.empty()) return "";
  const std::string digest = Digest().Add(NormalPath(JoinPath(storage, ""))).Finish();
  return JoinPath(folder, absl::StrCat("storage-", digest.substr(0, 16), ".id"));
}

absl::StatusOr<std::string> IdentifyStorage(FileSystem& files, const Options& options,
                                            const Store::Contents& database) {
  const std::string path = JoinPath(options.storage, job_files::kStorageToken);
  GM_ASSIGN_OR_RETURN(std::string id, ReadId(files, path));
  const std::string& in_database = database.cluster.storage_id;
  const bool is_outside = !IsInside(NormalPath(options.database), NormalPath(options.storage));
  if (!id.empty() && id == in_database && is_outside) return id;

  // The memo may be in a home that this user cannot enter. RememberStorage then reports that.
  const std::string in_memo = ReadId(files, options.storage_memo).value_or("");
  const bool is_database_used = !in_database.empty() || database.cluster.last_id > 0;
  const bool misses_memo = !in_memo.empty() && id != in_memo;
  const bool misses_database = id.empty() && is_database_used;
  if (!misses_memo && !misses_database) return id;

  std::string evidence = misses_memo ? options.storage_memo : "";
  if (misses_database) absl::StrAppend(&evidence, misses_memo ? " and " : "", options.database);
  const std::string& known = misses_memo ? in_memo : in_database;
  return absl::FailedPreconditionError(absl::StrCat(
      "the storage at ", options.storage,
      " is not the one that this coordinator has used: its file ", job_files::kStorageToken,
      id.empty() ? " is missing" : " has another id",
      IsUrl(path) ? ". Check --storage" : ", so it may not be mounted. Mount it",
      ", and start again. ",
      id.empty() ? absl::StrCat("If only that file was lost, write ",
                                known.empty() ? "any word" : known, " into it, with no newline. ")
                 : "",
      "If this storage is the right one, as after you have emptied or replaced it on purpose, "
      "remove ",
      evidence));
}

absl::Status RememberStorage(FileSystem& files, const Options& options, const std::string& id) {
  if (options.storage_memo.empty()) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const std::string known, ReadId(files, options.storage_memo));
  return known == id ? absl::OkStatus() : WriteFile(files, options.storage_memo, id);
}

}  // namespace gradmesh::coordinator
