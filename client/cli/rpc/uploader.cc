#include "client/cli/rpc/uploader.h"

#include <algorithm>
#include <iostream>
#include <map>

#include "common/base/text.h"
#include "common/job/path_tree.h"
#include "common/job/upload_pack.h"
#include "common/system/security/digest.h"

namespace gradmesh::cli {
namespace {

constexpr int64_t kChunkBytes = 1 << 20;
// An upload starts again when the coordinator restarts or its storage has been away.
constexpr int kMostUploadRestarts = 5;
constexpr int64_t kFullPackBytes = 64 << 20;

// Uploads what the cluster lacks of some contents, and returns their SHA-256. Messages call them
// `name`, and `read` acts as File::ReadAt.
absl::StatusOr<std::string> UploadContents(
    const Client& client, const std::string& name,
    absl::FunctionRef<absl::StatusOr<int64_t>(int64_t, std::span<char>)> read) {
  Digest digest;
  v1::UploadChunkRequest request;
  for (std::string piece(kChunkBytes, '\0'); std::ssize(piece) == kChunkBytes;) {
    GM_ASSIGN_OR_RETURN(const int64_t count, read(request.size(), piece));
    piece.resize(count);
    digest.Add(piece);
    request.set_size(request.size() + count);
  }
  request.set_sha256(digest.Finish());
  int restarts = 0;
  for (bool is_first = true;;) {
    const absl::StatusOr<v1::UploadChunkResponse> answer =
        client.CallWithRetries(&Api::UploadChunk, request);
    GM_RETURN_IF_ERROR(Annotate(name, answer.status()));
    if (answer->is_complete()) return request.sha256();
    if (answer->is_verifying()) {
      request.set_offset(answer->received());
      request.clear_data();
      continue;
    }
    if (std::exchange(is_first, false)) {
      std::cerr << "uploading " << Printable(name) << " ("
                << FormatBytes(request.size() - answer->received()) << ")\n";
    }
    if (answer->received() < request.offset() && ++restarts > kMostUploadRestarts) {
      return absl::UnavailableError(absl::StrCat("cannot upload ", name,
                                                 ": the coordinator has lost it ", restarts,
                                                 " times; check the cluster's storage"));
    }
    request.set_offset(answer->received());
    std::string& data = *request.mutable_data();
    data.resize(std::clamp<int64_t>(request.size() - request.offset(), 0, kChunkBytes));
    GM_ASSIGN_OR_RETURN(const int64_t count, read(request.offset(), data));
    if (count < std::ssize(data)) return BadInput(name, " has changed while it was being uploaded");
  }
}

// Builds and uploads one pack after another.
class Packer {
 public:
  Packer(const Client& client, std::string folder, v1::SubmitJobRequest& request)
      : client_(client), folder_(std::move(folder)), request_(request) {}

  absl::Status Add(const std::string& path, std::string_view contents) {
    v1::UploadPack::Entry& entry = *index_.add_entries();
    entry.set_path(path.substr(JoinPath(folder_, "").size()));
    entry.set_size(std::ssize(contents));
    contents_ += contents;
    // About one name in 1,024 ends a pack, so a new or a removed file changes only its own pack.
    const bool ends_pack = Digest().Add(entry.path()).Finish() < "004";
    return ends_pack || std::ssize(contents_) >= kFullPackBytes ? Flush() : absl::OkStatus();
  }

  absl::Status Flush() {
    if (index_.entries().empty()) return absl::OkStatus();
    const std::string pack = UploadPackBytes(index_, contents_);
    const auto read = [&](int64_t offset, std::span<char> buffer) -> absl::StatusOr<int64_t> {
      return pack.copy(buffer.data(), buffer.size(), std::min<size_t>(offset, pack.size()));
    };
    const std::string name = absl::StrCat(Counted(index_.entries_size(), "file"), " in ", folder_);
    GM_ASSIGN_OR_RETURN(const std::string sha256, UploadContents(client_, name, read));
    (*request_.mutable_uploads())[UploadPackPath(folder_, packs_++)] = sha256;
    index_.Clear();
    contents_.clear();
    return absl::OkStatus();
  }

 private:
  const Client& client_;
  const std::string folder_;
  v1::SubmitJobRequest& request_;
  int packs_ = 0;
  v1::UploadPack index_;
  std::string contents_;
};

absl::Status CheckIsUtf8Path(const std::string& path) {
  return IsUtf8(path) ? absl::OkStatus() : BadInput("the path ", Quoted(path), " is not UTF-8");
}

}  // namespace

absl::Status UploadFile(const Client& client, const std::string& path,
                        v1::SubmitJobRequest& request) {
  GM_RETURN_IF_ERROR(CheckIsUtf8Path(path));
  if (request.uploads().contains(NormalPath(path))) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const auto file, AsBadInput(LocalFileSystem().Open(path)));
  const auto read = [&](int64_t offset, std::span<char> buffer) {
    return file->ReadAt(offset, buffer);
  };
  GM_ASSIGN_OR_RETURN(const std::string sha256, UploadContents(client, path, read));
  (*request.mutable_uploads())[NormalPath(path)] = sha256;
  return absl::OkStatus();
}

absl::Status UploadInPacks(const Client& client, std::vector<std::string> paths,
                           v1::SubmitJobRequest& request) {
  // The cluster cannot see this host's links, so it resolves ".." lexically, as these keys do.
  std::map<std::string, std::string> by_name;
  for (std::string& path : paths) {
    GM_RETURN_IF_ERROR(CheckIsUtf8Path(path));
    std::string name = NormalPath(path);
    if (!request.uploads().contains(name)) by_name.emplace(std::move(name), std::move(path));
  }
  if (by_name.empty()) return absl::OkStatus();
  Packer packer(client, CommonFolder({by_name.begin()->first, by_name.rbegin()->first}), request);
  for (const auto& [name, path] : by_name) {
    const absl::StatusOr<std::string> contents =
        ReadFile(LocalFileSystem(), path, kLargestPackedFile);
    if (absl::IsOutOfRange(contents.status())) {
      GM_RETURN_IF_ERROR(UploadFile(client, path, request));
      continue;
    }
    if (!contents.ok()) return AsBadInput(contents).status();
    GM_RETURN_IF_ERROR(packer.Add(name, *contents));
  }
  return packer.Flush();
}

}  // namespace gradmesh::cli
