#include "common/checkpoint/verified_uploads.h"

#include <set>

#include "absl/synchronization/mutex.h"
#include "common/base/status.h"
#include "common/storage/forwarding_file_system.h"
#include "common/system/security/digest.h"

namespace gradmesh::checkpoint {
namespace {

class UploadVerifier final : public ForwardingFileSystem {
 public:
  UploadVerifier(FileSystem& files, const v1::FileAccess& access)
      : files_(files), access_(access) {}

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    absl::StatusOr<std::unique_ptr<File>> file = files_.Open(path);
    const auto upload = access_.uploads().find(NormalPath(path));
    if (upload == access_.uploads().end()) return file;
    if (absl::IsNotFound(file.status())) return MustBeSentAgain(path, "missing");
    GM_RETURN_IF_ERROR(file.status());
    const std::string sha256 = FileName(upload->second);
    if (const absl::MutexLock lock(mutex_); verified_.contains(sha256)) return file;
    Digest digest;
    GM_RETURN_IF_ERROR(ForEachPiece(**file, [&](std::string_view piece) { digest.Add(piece); }));
    if (digest.Finish() != sha256) return MustBeSentAgain(path, "damaged");
    const absl::MutexLock lock(mutex_);
    verified_.insert(sha256);
    return file;
  }

 private:
  static absl::Status MustBeSentAgain(const std::string& path, std::string_view state) {
    return BadInput(
        "the cluster's copy of ", path, " is ", state,
        "; submit the job again from a host that has the file, which replaces the copy");
  }

  absl::Status Forward(std::span<const std::string> /*paths*/, Access /*access*/,
                       Call call) override {
    return call(files_);
  }

  FileSystem& files_;
  const v1::FileAccess& access_;
  absl::Mutex mutex_;
  std::set<std::string> verified_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<FileSystem> VerifyingUploads(FileSystem& files, const v1::FileAccess& access) {
  return std::make_unique<UploadVerifier>(files, access);
}

}  // namespace gradmesh::checkpoint
