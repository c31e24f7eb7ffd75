#include "tests/doubles/nfs_client.h"

#include "common/base/status.h"
#include "tests/doubles/nfs_pages.h"

namespace gradmesh::doubles {
namespace {

class CachedFile final : public MutableFile {
 public:
  CachedFile(std::unique_ptr<MutableFile> remote, std::string copy)
      : remote_(std::move(remote)), pages_(std::move(copy)) {}

  absl::StatusOr<int64_t> Size() const override { return remote_->Size(); }
  absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const override {
    return remote_->ReadAt(offset, buffer);
  }
  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override {
    return remote_->Map();
  }
  std::string Location() const override { return remote_->Location(); }

  absl::Status WriteAt(int64_t offset, std::string_view bytes) override {
    GM_ASSIGN_OR_RETURN(const int64_t size, Size());
    const NfsPages::Write sent = pages_.Extend({offset, bytes}, size);
    return remote_->WriteAt(sent.offset, sent.bytes);
  }
  absl::Status Resize(int64_t size) override { return remote_->Resize(size); }
  absl::Status Sync() override { return remote_->Sync(); }

 private:
  const std::unique_ptr<MutableFile> remote_;
  NfsPages pages_;
};

}  // namespace

class NfsClient::DirectoryLock final : public FileLock {
 public:
  DirectoryLock(NfsClient& client, std::string path) : client_(client), path_(std::move(path)) {}
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;
  ~DirectoryLock() override {
    const absl::MutexLock lock(client_.mutex_);
    client_.locked_directories_.erase(path_);
  }

 private:
  NfsClient& client_;
  const std::string path_;
};

absl::StatusOr<std::unique_ptr<MutableFile>> NfsClient::Edit(const std::string& path) {
  GM_ASSIGN_OR_RETURN(std::unique_ptr<MutableFile> remote, server_.Edit(path));
  GM_ASSIGN_OR_RETURN(const auto contents, remote->Map());
  return std::make_unique<CachedFile>(std::move(remote), std::string(*contents));
}

absl::StatusOr<std::unique_ptr<FileLock>> NfsClient::Lock(const std::string& path,
                                                          const std::string& owner) {
  const bool is_directory = server_.List(path).ok();
  if (!is_directory) return server_.Lock(path, owner);
  const absl::MutexLock lock(mutex_);
  if (locked_directories_.insert(path).second) return std::make_unique<DirectoryLock>(*this, path);
  return absl::AlreadyExistsError(path + " is locked by another process");
}

}  // namespace gradmesh::doubles
