#include "client/cli/local/buckets.h"

#include <set>

#include "common/base/status.h"
#include "common/job/resolve.h"
#include "common/storage/file_system.h"

namespace gradmesh::cli {
namespace {

std::string BucketOf(const std::string& url) {
  return url.substr(0, url.find('/', kS3Scheme.size()));
}

}  // namespace

absl::Status CheckBucket(const std::string& path) {
  if (!IsUrl(path)) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const bool exists, AsBadInput(AnyFileSystem().Exists(path)));
  // An account may have the right to use a folder, but not to list the whole bucket.
  if (exists || AnyFileSystem().Exists(BucketOf(path)).value_or(true)) return absl::OkStatus();
  return BadInput("cannot use ", path, ": there is no such bucket");
}

absl::Status CheckBucketsOf(const v1::JobSpec& job) {
  std::set<std::string> checked;
  for (const NamedPath& named : PathsOf(job)) {
    if (!IsUrl(named.path) || !checked.insert(BucketOf(named.path)).second) continue;
    GM_RETURN_IF_ERROR(AtField(named.field, CheckBucket(named.path)));
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::cli
