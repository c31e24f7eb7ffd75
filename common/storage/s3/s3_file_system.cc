// The FileSystem of s3:// URLs, and the entry point of the module gradmesh-s3.so.

#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "absl/log/log.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/parallel.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"
#include "common/storage/s3/client.h"
#include "common/storage/s3/object_lock.h"
#include "common/storage/s3/object_reader.h"
#include "common/storage/s3/object_writer.h"

namespace gradmesh::s3 {
namespace {

constexpr size_t kDeletionsAtOnce = 16;
constexpr char kWildcards[] = "*?[\\";

enum class Depth : uint8_t { kAnyOne, kChildren, kAll };

// Returns the keys in a folder whose next name begins with `start`. With kChildren, a subfolder
// stands for all that is in it.
absl::StatusOr<std::vector<std::string>> ListKeys(const Object& folder, Depth depth,
                                                  const std::string& start = "") {
  Aws::S3::Model::ListObjectsV2Request request;
  request.SetBucket(folder.bucket);
  request.SetPrefix(folder.Prefix() + start);
  if (depth == Depth::kChildren) request.SetDelimiter("/");
  if (depth == Depth::kAnyOne) request.SetMaxKeys(1);
  for (std::vector<std::string> keys;;) {
    const auto answer = Client().ListObjectsV2(request);
    GM_RETURN_IF_ERROR(folder.Check("list", answer));
    const auto& page = answer.GetResult();
    for (const auto& object : page.GetContents()) keys.push_back(object.GetKey());
    for (const auto& subfolder : page.GetCommonPrefixes()) keys.push_back(subfolder.GetPrefix());
    if (!page.GetIsTruncated() || (depth == Depth::kAnyOne && !keys.empty())) return keys;
    request.SetContinuationToken(page.GetNextContinuationToken());
  }
}

// Returns the names of a folder's children among its keys. Some tools make an object for the folder
// itself, which is no child.
std::vector<std::string> NamesOf(const Object& folder, const std::vector<std::string>& keys) {
  std::set<std::string> names;
  for (const std::string_view key : keys) {
    names.emplace(absl::StripSuffix(key.substr(folder.Prefix().size()), "/"));
  }
  for (const char* no_child : {"", ".", ".."}) names.erase(no_child);
  return {names.begin(), names.end()};
}

// Not every compatible store takes the SDK's request for many objects, so each has its own.
absl::Status DeleteKeys(const std::string& bucket, const std::vector<std::string>& keys) {
  return ForEachInParallel(keys.size(), kDeletionsAtOnce, [&](size_t i) {
    const Object object = {bucket, keys[i]};
    const absl::Status status = object.Check(
        "remove", Client().DeleteObject(object.Make<Aws::S3::Model::DeleteObjectRequest>()));
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  });
}

class S3FileSystem final : public FileSystem {
 public:
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    GM_ASSIGN_OR_RETURN(const Object object, Object::Parse(path));
    return ObjectReader::Open(object);
  }

  absl::StatusOr<std::unique_ptr<Writer>> Create(const std::string& path,
                                                 int64_t expected_bytes) override {
    GM_ASSIGN_OR_RETURN(Object object, Object::Parse(path));
    return CreateObject(std::move(object), expected_bytes);
  }

  absl::StatusOr<bool> Exists(const std::string& path) override {
    GM_ASSIGN_OR_RETURN(const Object object, Object::Parse(path));
    if (!object.key.empty()) {
      absl::Status opened = ObjectReader::Open(object).status();
      if (opened.ok()) return true;
      if (!absl::IsNotFound(opened)) return opened;
    }
    const auto keys = ListKeys(object, Depth::kAnyOne);
    if (absl::IsNotFound(keys.status())) return false;
    GM_RETURN_IF_ERROR(keys.status());
    return object.key.empty() || !keys->empty();
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override {
    GM_ASSIGN_OR_RETURN(const Object folder, Object::Parse(directory));
    GM_ASSIGN_OR_RETURN(const auto keys, ListKeys(folder, Depth::kChildren));
    if (keys.empty() && !folder.key.empty()) {
      return absl::NotFoundError("cannot list " + folder.Url() + ": there is no such folder");
    }
    return NamesOf(folder, keys);
  }

  // Only the folders that a wildcard stands in are listed, from the name's fixed start on.
  absl::StatusOr<std::vector<std::string>> Glob(const std::string& pattern) override {
    GM_ASSIGN_OR_RETURN(const Object whole, Object::Parse(pattern));
    const std::vector<std::string> parts = absl::StrSplit(whole.key, '/');
    std::vector<Object> found = {{whole.bucket, ""}};
    for (const std::string& part : parts) {
      const size_t wildcard = part.find_first_of(kWildcards);
      std::vector<Object> next;
      for (const Object& folder : found) {
        std::vector<std::string> names = {part};
        if (wildcard != std::string::npos || &part == &parts.back()) {
          GM_ASSIGN_OR_RETURN(const auto keys,
                              ListKeys(folder, Depth::kChildren, part.substr(0, wildcard)));
          names = NamesOf(folder, keys);
        }
        for (const std::string& name : names) {
          if (fnmatch(part.c_str(), name.c_str(), FNM_PERIOD) != 0) continue;
          next.push_back({whole.bucket, folder.Prefix() + name});
        }
      }
      found = std::move(next);
    }
    std::vector<std::string> urls(found.size());
    std::ranges::transform(found, urls.begin(), &Object::Url);
    std::ranges::sort(urls);
    return urls;
  }

  absl::Status Move(const std::string& from, const std::string& to) override {
    GM_ASSIGN_OR_RETURN(const Object source, Object::Parse(from));
    GM_RETURN_IF_ERROR(CopyFile(*this, from, to));
    if (NormalPath(from) == NormalPath(to)) return absl::OkStatus();
    return DeleteKeys(source.bucket, {source.key});
  }

  absl::Status RemoveAll(const std::string& path) override {
    GM_ASSIGN_OR_RETURN(const Object object, Object::Parse(path));
    // Some stores hide what is in a folder while an object has its name, so that goes first.
    if (!object.key.empty()) GM_RETURN_IF_ERROR(DeleteKeys(object.bucket, {object.key}));
    const auto keys = ListKeys(object, Depth::kAll);
    if (absl::IsNotFound(keys.status())) return absl::OkStatus();
    return keys.ok() ? DeleteKeys(object.bucket, *keys) : keys.status();
  }

  absl::Status RemoveDrafts(const std::vector<std::string>& paths) override {
    if (paths.empty()) return absl::OkStatus();
    GM_ASSIGN_OR_RETURN(const Object first, Object::Parse(paths[0]));
    // The whole bucket's uploads are listed, because MinIO takes a prefix for an object's name.
    Aws::S3::Model::ListMultipartUploadsRequest request;
    request.SetBucket(first.bucket);
    for (;;) {
      const auto answer = Client().ListMultipartUploads(request);
      const absl::Status listed = first.Check("list the unfinished uploads of", answer);
      // Many policies lack this right, which must not keep jobs from ending or being deleted.
      if (absl::IsPermissionDenied(listed)) {
        LOG_FIRST_N(WARNING, 1) << "broken uploads stay in the bucket: " << listed.message();
        return absl::OkStatus();
      }
      GM_RETURN_IF_ERROR(listed);
      const auto& page = answer.GetResult();
      for (const auto& upload : page.GetUploads()) {
        const Object object = {first.bucket, upload.GetKey()};
        const auto has_it = [&](const auto& path) {
          return IsInside(object.Url(), NormalPath(path));
        };
        if (std::ranges::none_of(paths, has_it)) continue;
        const auto aborted = Client().AbortMultipartUpload(
            object.Make<Aws::S3::Model::AbortMultipartUploadRequest>().WithUploadId(
                upload.GetUploadId()));
        if (aborted.IsSuccess() || aborted.GetError().GetExceptionName() == "NoSuchUpload") {
          continue;
        }
        return object.Error("abort the upload of", aborted.GetError());
      }
      if (!page.GetIsTruncated()) return absl::OkStatus();
      request.SetKeyMarker(page.GetNextKeyMarker());
      request.SetUploadIdMarker(page.GetNextUploadIdMarker());
    }
  }

  absl::StatusOr<std::unique_ptr<FileLock>> Lock(const std::string& path,
                                                 const std::string& owner) override {
    GM_ASSIGN_OR_RETURN(const Object object, Object::Parse(path));
    return LockObject(object, owner);
  }

  absl::StatusOr<std::unique_ptr<MutableFile>> Edit(const std::string& path) override {
    return absl::UnimplementedError(path + " is an object, which cannot be changed in place");
  }
  absl::Status MakeDirectories(const std::string& /*path*/) override { return absl::OkStatus(); }
  absl::Status SyncDirectory(const std::string& /*path*/) override { return absl::OkStatus(); }
  absl::Status CheckRoom(const std::string& /*directory*/, int64_t /*bytes*/) override {
    return absl::OkStatus();
  }
};

}  // namespace
}  // namespace gradmesh::s3

// AnyFileSystem looks this function up by name.
extern "C" gradmesh::FileSystem* GradmeshS3FileSystem() {
  // The first client starts the SDK, without which even the digest of a request would crash.
  gradmesh::s3::Client();
  return new gradmesh::s3::S3FileSystem;
}
