#include "common/job/upload_pack.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/path_tree.h"
#include "common/storage/forwarding_file_system.h"

namespace gradmesh {
namespace {

constexpr std::string_view kPackPrefix = ".gradmesh-pack-";
constexpr int64_t kLargestPackIndex = 16 << 20;

class PackedFile final : public File {
 public:
  PackedFile(std::unique_ptr<File> pack, int64_t offset, int64_t size)
      : pack_(std::move(pack)), offset_(offset), size_(size) {}

  absl::StatusOr<int64_t> Size() const override { return size_; }
  absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const override {
    if (offset < 0 || offset >= size_) return 0;
    return pack_->ReadAt(offset_ + offset,
                         buffer.first(std::min(std::ssize(buffer), size_ - offset)));
  }
  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override {
    const auto copy = std::make_shared<std::pair<std::string, std::string_view>>();
    copy->first.resize(size_);
    GM_RETURN_IF_ERROR(ReadAt(0, copy->first).status());
    copy->second = copy->first;
    return std::shared_ptr<const std::string_view>(copy, &copy->second);
  }
  std::string Location() const override { return pack_->Location(); }

 private:
  const std::unique_ptr<File> pack_;
  const int64_t offset_;
  const int64_t size_;
};

class PackView final : public ForwardingFileSystem {
 public:
  explicit PackView(FileSystem& files) : files_(files) {}

  absl::Status AddUploads(const v1::FileAccess& access) {
    for (const auto& [path, kept_at] : access.uploads()) {
      if (FileName(path).starts_with(kPackPrefix)) {
        packs_.insert(path);
      } else {
        tree_.Add(path);
      }
    }
    for (const std::string& pack : packs_) GM_RETURN_IF_ERROR(AddPack(pack));
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    const auto found = places_.find(NormalPath(path));
    if (found == places_.end()) return files_.Open(path);
    const Place& place = found->second;
    GM_ASSIGN_OR_RETURN(std::unique_ptr<File> pack, files_.Open(*place.pack));
    return std::make_unique<PackedFile>(std::move(pack), place.offset, place.size);
  }

  absl::StatusOr<bool> Exists(const std::string& path) override {
    if (tree_.IsFile(path) || tree_.IsFolder(path)) return true;
    return files_.Exists(path);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override {
    if (tree_.IsFolder(directory)) return tree_.List(directory);
    return files_.List(directory);
  }

  absl::StatusOr<std::vector<std::string>> Glob(const std::string& pattern) override {
    if (std::vector<std::string> paths = tree_.Glob(pattern); !paths.empty()) return paths;
    return files_.Glob(pattern);
  }

 private:
  struct Place {
    const std::string* pack;
    int64_t offset;
    int64_t size;
  };

  absl::Status AddPack(const std::string& path) {
    GM_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, files_.Open(path));
    GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
    absl::Status invalid = BadInput("the upload ", Printable(path), " is no pack of files");
    int64_t length = 0;
    GM_RETURN_IF_ERROR(
        file->ReadAt(0, {reinterpret_cast<char*>(&length), sizeof(length)}).status());
    if (length < 0 || length > kLargestPackIndex) return invalid;
    std::string bytes(length, '\0');
    GM_RETURN_IF_ERROR(file->ReadAt(sizeof(length), bytes).status());
    v1::UploadPack index;
    if (!index.ParseFromString(bytes)) return invalid;
    int64_t offset = int64_t{sizeof(length)} + length;
    for (const v1::UploadPack::Entry& entry : index.entries()) {
      if (entry.size() < 0 || entry.size() > kLargestPackedFile) return invalid;
      const std::string name = NormalPath(JoinPath(ParentOf(path), entry.path()));
      if (!tree_.IsFile(name)) places_[name] = {&path, offset, entry.size()};
      tree_.Add(name);
      offset += entry.size();
    }
    return offset == size ? absl::OkStatus() : invalid;
  }

  absl::Status Forward(std::span<const std::string> /*paths*/, Access /*access*/,
                       Call call) override {
    return call(files_);
  }

  FileSystem& files_;
  std::set<std::string> packs_;
  // The tree has the packed files and all other uploads, since a folder may hold both.
  PathTree tree_;
  std::map<std::string, Place> places_;
};

}  // namespace

std::string UploadPackPath(std::string_view folder, int number) {
  return JoinPath(folder, absl::StrFormat("%s%05d", kPackPrefix, number));
}

std::string UploadPackBytes(const v1::UploadPack& index, std::string_view contents) {
  const std::string bytes = index.SerializeAsString();
  const int64_t length = std::ssize(bytes);
  return absl::StrCat(std::string_view(reinterpret_cast<const char*>(&length), sizeof(length)),
                      bytes, contents);
}

absl::StatusOr<std::unique_ptr<FileSystem>> WithPackedFiles(FileSystem& files,
                                                            const v1::FileAccess& access) {
  auto view = std::make_unique<PackView>(files);
  GM_RETURN_IF_ERROR(view->AddUploads(access));
  return view;
}

}  // namespace gradmesh
