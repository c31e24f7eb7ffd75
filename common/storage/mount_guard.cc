#include "common/storage/mount_guard.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <functional>

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/storage/forwarding_file_system.h"

namespace gradmesh {
namespace {

constexpr int64_t kLargestMarker = 1000;
// A bucket is never unmounted, and each check of it takes two requests. Its marker changes only if
// a lock is taken over, which takes longer than this.
constexpr absl::Duration kTrustInUrls = absl::Seconds(2);

absl::Status CheckMarker(FileSystem& files, const std::string& path, const std::string& contents) {
  const absl::StatusOr<std::string> found = ReadFile(files, path, kLargestMarker);
  if (found.ok() && *found == contents) return absl::OkStatus();
  // A process that has run out of open files cannot tell, and waiting would not help it.
  const int error = ErrnoOf(found.status());
  if (error == EMFILE || error == ENFILE) return found.status();
  const bool is_other = found.ok() || absl::IsNotFound(found.status());
  return OutageError(absl::StrCat(
      "the storage at ", ParentOf(path), " is not available: ",
      is_other ? absl::StrCat("its file ", FileName(path), found.ok() ? " has changed" : " is gone",
                              IsUrl(path) ? "" : ", so it may not be mounted")
               : found.status().message()));
}

// A writer whose mount has gone gives a plain error, which `check` then replaces by an outage.
class GuardedWriter final : public Writer {
 public:
  GuardedWriter(std::unique_ptr<Writer> writer, std::function<absl::Status()> check)
      : writer_(std::move(writer)), check_(std::move(check)) {}

  absl::Status Append(std::string_view bytes) override { return Checked(writer_->Append(bytes)); }
  absl::Status AppendFile(const File& file, int64_t bytes) override {
    return Checked(writer_->AppendFile(file, bytes));
  }
  absl::Status RewriteStart(std::string_view bytes) override {
    return Checked(writer_->RewriteStart(bytes));
  }
  absl::Status Commit() override { return Checked(writer_->Commit()); }

 private:
  absl::Status Checked(absl::Status status) const {
    if (!status.ok() && !IsOutage(status)) GM_RETURN_IF_ERROR(check_());
    return status;
  }

  const std::unique_ptr<Writer> writer_;
  const std::function<absl::Status()> check_;
};

class MountGuard final : public ForwardingFileSystem {
 public:
  MountGuard(FileSystem& files, Markers markers) : files_(files), markers_(std::move(markers)) {
    for (const auto& [marker, contents] : markers_) last_checks_[marker] = 0;
  }

  absl::StatusOr<std::unique_ptr<Writer>> Create(const std::string& path,
                                                 int64_t expected_bytes) override {
    GM_ASSIGN_OR_RETURN(auto writer, ForwardingFileSystem::Create(path, expected_bytes));
    return std::make_unique<GuardedWriter>(std::move(writer),
                                           [this, path] { return Check({&path, 1}); });
  }

 private:
  absl::Status Forward(std::span<const std::string> paths, Access access, Call call) override {
    if (access == Access::kWrite) GM_RETURN_IF_ERROR(Check(paths));
    absl::Status status = call(files_);
    // The mount may have gone during the call, whose answer is then the mount point's.
    if (!IsOutage(status)) GM_RETURN_IF_ERROR(Check(paths));
    return status;
  }

  absl::Status Check(std::span<const std::string> paths) {
    for (const auto& [marker, contents] : markers_) {
      const std::string folder = NormalPath(ParentOf(marker));
      const auto is_inside = [&](const auto& path) { return IsInside(NormalPath(path), folder); };
      if (std::ranges::none_of(paths, is_inside)) continue;
      const int64_t now = absl::GetCurrentTimeNanos();
      std::atomic<int64_t>& last_check = last_checks_.at(marker);
      if (IsUrl(marker) && absl::Nanoseconds(std::abs(now - last_check)) < kTrustInUrls) continue;
      GM_RETURN_IF_ERROR(CheckMarker(files_, marker, contents));
      last_check = now;
    }
    return absl::OkStatus();
  }

  FileSystem& files_;
  const Markers markers_;
  // Each marker was last found intact at this time, in nanoseconds since 1970.
  std::map<std::string, std::atomic<int64_t>> last_checks_;
};

}  // namespace

absl::Status CheckMarkers(FileSystem& files, const Markers& markers) {
  for (const auto& [path, contents] : markers) {
    GM_RETURN_IF_ERROR(CheckMarker(files, path, contents));
  }
  return absl::OkStatus();
}

std::unique_ptr<FileSystem> GuardMounts(FileSystem& files, Markers markers) {
  return std::make_unique<MountGuard>(files, std::move(markers));
}

}  // namespace gradmesh
