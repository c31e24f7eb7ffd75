#include "tests/doubles/crashing_file_system.h"

#include "absl/strings/str_split.h"
#include "common/base/random.h"
#include "common/base/status.h"

namespace gradmesh::doubles {

struct CrashingFileSystem::Node {
  std::string bytes;
  std::string synced_bytes;
  std::map<std::string, std::shared_ptr<Node>> names;
  std::map<std::string, std::shared_ptr<Node>> synced_names;
};

namespace {

using Node = CrashingFileSystem::Node;

void Forget(Node& node, uint64_t luck) {
  node.bytes = node.synced_bytes;
  if (luck % 2 == 0) node.names = node.synced_names;
  node.synced_names = node.names;
  for (const auto& [name, child] : node.names) {
    Forget(*child, luck == 0 ? 0 : DeriveKey(luck, name));
  }
}

class MemoryFile final : public MutableFile {
 public:
  std::string Location() const override { return ""; }

  MemoryFile(CrashingFileSystem& files, std::shared_ptr<Node> node)
      : files_(files), node_(std::move(node)) {}

  absl::StatusOr<int64_t> Size() const override {
    GM_RETURN_IF_ERROR(files_.Count());
    return node_->bytes.size();
  }

  absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const override {
    GM_RETURN_IF_ERROR(files_.Count());
    return node_->bytes.copy(buffer.data(), buffer.size(),
                             std::min<size_t>(offset, node_->bytes.size()));
  }

  // A write that fails has still written half of its bytes.
  absl::Status WriteAt(int64_t offset, std::string_view bytes) override {
    absl::Status status = files_.Count();
    if (!status.ok()) bytes.remove_suffix(bytes.size() / 2);
    node_->bytes.resize(std::max(node_->bytes.size(), offset + bytes.size()));
    node_->bytes.replace(offset, bytes.size(), bytes);
    return status;
  }

  absl::Status Resize(int64_t size) override {
    GM_RETURN_IF_ERROR(files_.Count());
    node_->bytes.resize(size);
    return absl::OkStatus();
  }

  absl::Status Sync() override {
    GM_RETURN_IF_ERROR(files_.Count());
    node_->synced_bytes = node_->bytes;
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override {
    GM_RETURN_IF_ERROR(files_.Count());
    return std::make_shared<const std::string_view>(node_->bytes);
  }

 private:
  CrashingFileSystem& files_;
  const std::shared_ptr<Node> node_;
};

}  // namespace

CrashingFileSystem::CrashingFileSystem() : root_(std::make_shared<Node>()) {}

void CrashingFileSystem::FailCall(int64_t number, bool for_good) {
  calls_until_fault_ = number;
  for_good_ = for_good;
  has_failed_ = false;
}

void CrashingFileSystem::Crash(uint64_t luck) {
  Forget(*root_, luck);
  calls_until_fault_ = INT64_MAX;
}

absl::Status CrashingFileSystem::Count() {
  const int64_t left = calls_until_fault_--;
  if (left > 0 || (left < 0 && !for_good_)) return absl::OkStatus();
  has_failed_ = true;
  return absl::UnavailableError("an injected fault");
}

absl::StatusOr<std::unique_ptr<File>> CrashingFileSystem::Open(const std::string& path) {
  GM_RETURN_IF_ERROR(Count());
  if (!Has(path)) return absl::NotFoundError(path);
  return std::make_unique<MemoryFile>(*this, Find(path));
}

absl::StatusOr<std::unique_ptr<MutableFile>> CrashingFileSystem::Edit(const std::string& path) {
  GM_RETURN_IF_ERROR(Count());
  if (!Has(ParentOf(path))) return absl::NotFoundError(path);
  Find(ParentOf(path))->names.try_emplace(FileName(path), std::make_shared<Node>());
  return std::make_unique<MemoryFile>(*this, Find(path));
}

absl::StatusOr<bool> CrashingFileSystem::Exists(const std::string& path) {
  GM_RETURN_IF_ERROR(Count());
  return Has(path);
}

absl::StatusOr<std::vector<std::string>> CrashingFileSystem::List(const std::string& directory) {
  GM_RETURN_IF_ERROR(Count());
  if (!Has(directory)) return absl::NotFoundError(directory);
  std::vector<std::string> names;
  for (const auto& [name, node] : Find(directory)->names) names.push_back(name);
  return names;
}

absl::Status CrashingFileSystem::MakeDirectories(const std::string& path) {
  GM_RETURN_IF_ERROR(Count());
  Node* node = root_.get();
  for (const std::string_view name : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    node = node->names.try_emplace(std::string(name), std::make_shared<Node>()).first->second.get();
  }
  return absl::OkStatus();
}

absl::Status CrashingFileSystem::Move(const std::string& from, const std::string& to) {
  GM_RETURN_IF_ERROR(Count());
  if (!Has(from) || !Has(ParentOf(to))) return absl::NotFoundError(from);
  if (Has(to) && !Find(to)->names.empty()) return absl::UnavailableError(to + " is not empty");
  Find(ParentOf(to))->names[FileName(to)] = Find(from);
  Find(ParentOf(from))->names.erase(FileName(from));
  return absl::OkStatus();
}

// The entries are removed one by one, so that the call can fail in the middle.
absl::Status CrashingFileSystem::RemoveAll(const std::string& path) {
  GM_RETURN_IF_ERROR(Count());
  const std::shared_ptr<Node> node = Find(path);
  if (node == nullptr) return absl::OkStatus();
  while (!node->names.empty()) {
    GM_RETURN_IF_ERROR(RemoveAll(JoinPath(path, node->names.begin()->first)));
  }
  Find(ParentOf(path))->names.erase(FileName(path));
  return absl::OkStatus();
}

absl::Status CrashingFileSystem::SyncDirectory(const std::string& path) {
  GM_RETURN_IF_ERROR(Count());
  const std::shared_ptr<Node> node = Find(path);
  if (node == nullptr) return absl::NotFoundError(path);
  node->synced_names = node->names;
  return absl::OkStatus();
}

std::shared_ptr<Node> CrashingFileSystem::Find(std::string_view path) const {
  std::shared_ptr<Node> node = root_;
  for (const std::string_view name : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    const auto found = node->names.find(std::string(name));
    if (found == node->names.end()) return nullptr;
    node = found->second;
  }
  return node;
}

}  // namespace gradmesh::doubles
