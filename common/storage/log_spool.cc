#include "common/storage/log_spool.h"

#include <algorithm>
#include <filesystem>

#include "absl/log/log.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/disk.h"

namespace gradmesh {
namespace {

constexpr absl::Duration kBetweenUploads = absl::Seconds(2);
// A log waits a second longer for each of this many bytes that it has, since the store rewrites it.
constexpr int64_t kBytesPerSecondOfWait = 250'000;

}  // namespace

// The state of one log. Its mutex is held while it is uploaded.
class LogSpool::Log {
 public:
  Log(FileSystem& files, std::string url, std::string copy)
      : files_(files), url_(std::move(url)), copy_(std::move(copy)) {}

  // Opens the copy, which it first downloads if there is none.
  absl::StatusOr<std::unique_ptr<MutableFile>> Edit() {
    const absl::MutexLock lock(mutex_);
    last_use_ = absl::Now();
    GM_ASSIGN_OR_RETURN(const bool has_copy, LocalFileSystem().Exists(copy_));
    GM_RETURN_IF_ERROR(has_copy ? CatchUpOnce() : Download());
    return LocalFileSystem().Edit(copy_);
  }

  absl::Status Resize(MutableFile& copy, int64_t size) {
    const absl::MutexLock lock(mutex_);
    if (size < common_bytes_) {
      common_bytes_ = size;
      object_has_more_ = true;
    }
    return copy.Resize(size);
  }

  absl::Status Upload(bool only_if_due) {
    const absl::MutexLock lock(mutex_);
    GM_ASSIGN_OR_RETURN(const bool has_copy, LocalFileSystem().Exists(copy_));
    if (!has_copy) return absl::OkStatus();
    GM_RETURN_IF_ERROR(CatchUpOnce());
    GM_ASSIGN_OR_RETURN(const auto copy, LocalFileSystem().Edit(copy_));
    GM_ASSIGN_OR_RETURN(const int64_t size, copy->Size());
    if (size == common_bytes_ && !object_has_more_) return absl::OkStatus();
    last_use_ = absl::Now();
    if (only_if_due && last_use_ - last_upload_ < absl::Seconds(size / kBytesPerSecondOfWait)) {
      return absl::OkStatus();
    }
    // After a power cut, the copy must not be older than the object that it will replace.
    GM_RETURN_IF_ERROR(copy->Sync());
    object_has_more_ = true;
    GM_RETURN_IF_ERROR(Replace(*copy, std::exchange(common_bytes_, 0), size));
    common_bytes_ = size;
    object_has_more_ = false;
    last_upload_ = absl::Now();
    return absl::OkStatus();
  }

  bool IsIdle(absl::Duration duration) {
    if (!mutex_.try_lock()) return false;
    const bool is_idle = absl::Now() - last_use_ > duration;
    mutex_.unlock();
    return is_idle;
  }

  absl::Status DropCopy() {
    const absl::MutexLock lock(mutex_);
    common_bytes_ = 0;
    object_has_more_ = true;
    return LocalFileSystem().RemoveAll(copy_);
  }

 private:
  // A copy that an earlier process has left may be older than the object, if another host has
  // written that since. The longer of the two counts.
  absl::Status CatchUpOnce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (is_current_) return absl::OkStatus();
    const absl::StatusOr<std::unique_ptr<File>> object = files_.Open(url_);
    if (!absl::IsNotFound(object.status())) {
      GM_RETURN_IF_ERROR(object.status());
      GM_ASSIGN_OR_RETURN(const int64_t size, (*object)->Size());
      GM_ASSIGN_OR_RETURN(const auto copy, LocalFileSystem().Open(copy_));
      GM_ASSIGN_OR_RETURN(const int64_t copied, copy->Size());
      if (size > copied) return Download();
    }
    is_current_ = true;
    return absl::OkStatus();
  }

  absl::Status Download() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const absl::StatusOr<std::unique_ptr<File>> object = files_.Open(url_);
    if (absl::IsNotFound(object.status())) {
      is_current_ = true;
      return WriteFile(LocalFileSystem(), copy_, "");
    }
    GM_RETURN_IF_ERROR(object.status());
    GM_ASSIGN_OR_RETURN(const int64_t size, (*object)->Size());
    GM_ASSIGN_OR_RETURN(const auto writer, LocalFileSystem().Create(copy_, size));
    GM_RETURN_IF_ERROR(writer->AppendFile(**object, size));
    GM_RETURN_IF_ERROR(writer->Commit());
    is_current_ = true;
    common_bytes_ = size;
    object_has_more_ = false;
    return absl::OkStatus();
  }

  // The store copies the `kept` bytes that it already has, if they are many.
  absl::Status Replace(const File& copy, int64_t kept, int64_t size) const {
    constexpr int64_t kFewestKeptBytes = 8 << 20;
    GM_ASSIGN_OR_RETURN(const auto writer, files_.Create(url_, size));
    if (kept < kFewestKeptBytes || kept > size) {
      kept = 0;
    } else {
      GM_ASSIGN_OR_RETURN(const auto object, files_.Open(url_));
      GM_RETURN_IF_ERROR(writer->AppendFile(*object, kept));
    }
    GM_ASSIGN_OR_RETURN(const auto text, copy.Map());
    GM_RETURN_IF_ERROR(writer->Append(text->substr(kept, size - kept)));
    return writer->Commit();
  }

  FileSystem& files_;
  const std::string url_;
  const std::string copy_;
  absl::Mutex mutex_;
  // The object is known to begin with this many bytes of the copy. Unless `object_has_more_`, it
  // is also known to end there.
  int64_t common_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool object_has_more_ ABSL_GUARDED_BY(mutex_) = true;
  bool is_current_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time last_use_ ABSL_GUARDED_BY(mutex_) = absl::Now();
  absl::Time last_upload_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

class LogSpool::OpenLog final : public MutableFile {
 public:
  OpenLog(std::shared_ptr<Log> log, std::unique_ptr<MutableFile> copy)
      : log_(std::move(log)), copy_(std::move(copy)) {}

  absl::StatusOr<int64_t> Size() const override { return copy_->Size(); }
  absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const override {
    return copy_->ReadAt(offset, buffer);
  }
  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override {
    return copy_->Map();
  }
  std::string Location() const override { return copy_->Location(); }

  absl::Status WriteAt(int64_t offset, std::string_view bytes) override {
    GM_ASSIGN_OR_RETURN(const int64_t size, Size());
    if (offset == size) return copy_->WriteAt(offset, bytes);
    return absl::UnimplementedError("a log in an object store can only be cut or appended to");
  }
  absl::Status Resize(int64_t size) override { return log_->Resize(*copy_, size); }
  absl::Status Sync() override { return log_->Upload(/*only_if_due=*/false); }

 private:
  const std::shared_ptr<Log> log_;
  const std::unique_ptr<MutableFile> copy_;
};

LogSpool::LogSpool(FileSystem& files, std::string folder, absl::Duration idle_life)
    : files_(files),
      folder_(std::move(folder)),
      idle_life_(idle_life),
      uploader_([this](const std::stop_token& stop) { KeepUploading(stop); }) {}

std::string LogSpool::LocalPathOf(const std::string& path) const {
  return IsUrl(path) ? JoinPath(folder_, NormalPath(path).substr(kS3Scheme.size())) : path;
}

absl::Status LogSpool::DropCopies(const std::string& directory) {
  if (!IsUrl(directory)) return absl::OkStatus();
  for (const std::string& url : CopiedUrls(directory)) GM_RETURN_IF_ERROR(LogOf(url)->DropCopy());
  const absl::MutexLock lock(mutex_);
  std::erase_if(logs_, [&](const auto& entry) {
    return IsInside(entry.first, NormalPath(directory)) && entry.second.use_count() == 1;
  });
  return LocalFileSystem().RemoveAll(LocalPathOf(directory));
}

absl::StatusOr<std::unique_ptr<File>> LogSpool::Open(const std::string& path) {
  if (IsUrl(path)) {
    if (auto copy = LocalFileSystem().Open(LocalPathOf(path)); copy.ok()) return copy;
  }
  return files_.Open(path);
}

absl::StatusOr<bool> LogSpool::Exists(const std::string& path) {
  if (IsUrl(path) && LocalFileSystem().Open(LocalPathOf(path)).ok()) return true;
  return files_.Exists(path);
}

absl::Status LogSpool::RemoveAll(const std::string& path) {
  GM_RETURN_IF_ERROR(DropCopies(path));
  return files_.RemoveAll(path);
}

absl::StatusOr<std::unique_ptr<MutableFile>> LogSpool::Edit(const std::string& path) {
  if (!IsUrl(path)) return files_.Edit(path);
  std::shared_ptr<Log> log = LogOf(NormalPath(path));
  GM_ASSIGN_OR_RETURN(std::unique_ptr<MutableFile> copy, log->Edit());
  return std::make_unique<OpenLog>(std::move(log), std::move(copy));
}

absl::Status LogSpool::SyncDirectory(const std::string& path) {
  if (!IsUrl(path)) return files_.SyncDirectory(path);
  for (const std::string& url : CopiedUrls(path)) {
    GM_RETURN_IF_ERROR(LogOf(url)->Upload(/*only_if_due=*/false));
  }
  return absl::OkStatus();
}

std::shared_ptr<LogSpool::Log> LogSpool::LogOf(const std::string& url) {
  const absl::MutexLock lock(mutex_);
  std::shared_ptr<Log>& log = logs_[url];
  if (log == nullptr) log = std::make_shared<Log>(files_, url, LocalPathOf(url));
  return log;
}

std::vector<std::string> LogSpool::CopiedUrls(const std::string& url) const {
  std::error_code error;
  if (std::filesystem::is_regular_file(LocalPathOf(url), error)) return {NormalPath(url)};
  std::vector<std::string> urls;
  for (std::filesystem::recursive_directory_iterator entry(LocalPathOf(url), error), end;
       !error && entry != end; entry.increment(error)) {
    std::error_code ignored;
    if (!entry->is_regular_file(ignored) || IsDraftName(entry->path().string())) continue;
    urls.push_back(absl::StrCat(kS3Scheme, entry->path().lexically_relative(folder_).string()));
  }
  return urls;
}

void LogSpool::KeepUploading(const std::stop_token& stop) {
  absl::Notification is_stopped;
  const std::stop_callback notify(stop, [&] { is_stopped.Notify(); });
  for (bool is_last = false; !is_last;) {
    is_last = is_stopped.WaitForNotificationWithTimeout(kBetweenUploads);
    for (const std::string& url : CopiedUrls(std::string(kS3Scheme))) {
      const absl::Status status = LogOf(url)->Upload(/*only_if_due=*/!is_last);
      LOG_IF_EVERY_N_SEC(WARNING, !status.ok(), 60)
          << "will try again to upload a log: " << Printable(status.message());
      if (IsOutage(status)) break;
      const absl::MutexLock lock(mutex_);
      const auto log = logs_.find(url);
      if (status.ok() && log != logs_.end() && log->second.use_count() == 1 &&
          log->second->IsIdle(idle_life_) && log->second->DropCopy().ok()) {
        logs_.erase(log);
      }
    }
  }
}

}  // namespace gradmesh
