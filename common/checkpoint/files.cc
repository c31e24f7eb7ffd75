#include "common/checkpoint/files.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/crc/crc32c.h"
#include "common/base/status.h"
#include "common/storage/safetensors.h"

namespace gradmesh::checkpoint {
namespace {

class ChecksummingWriter {
 public:
  static absl::StatusOr<ChecksummingWriter> Create(FileSystem& files, const std::string& directory,
                                                   std::string_view name) {
    ChecksummingWriter writer;
    writer.description_.set_name(name);
    GM_RETURN_IF_ERROR(files.MakeDirectories(directory));
    GM_ASSIGN_OR_RETURN(writer.file_,
                        files.Open(JoinPath(directory, name), FileSystem::Mode::kWrite));
    GM_RETURN_IF_ERROR(writer.file_->Resize(0));
    return writer;
  }

  absl::Status Append(std::string_view bytes) {
    GM_RETURN_IF_ERROR(file_->WriteAt(description_.bytes(), bytes));
    while (!bytes.empty()) {
      const int64_t filled = description_.bytes() % kBlockBytes;
      if (filled == 0) description_.add_crc32c(0);
      const std::string_view part = bytes.substr(0, kBlockBytes - filled);
      uint32_t& crc = *description_.mutable_crc32c()->rbegin();
      crc = static_cast<uint32_t>(absl::ExtendCrc32c(absl::crc32c_t{crc}, part));
      description_.set_bytes(description_.bytes() + std::ssize(part));
      bytes.remove_prefix(part.size());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::CheckpointFile> Finish(FileSystem& files, const std::string& directory) {
    GM_RETURN_IF_ERROR(file_->Sync());
    GM_RETURN_IF_ERROR(files.SyncDirectory(directory));
    return description_;
  }

  v1::CheckpointFile& description() { return description_; }

 private:
  std::unique_ptr<File> file_;
  v1::CheckpointFile description_;
};

class CheckedFile final : public File {
 public:
  CheckedFile(std::unique_ptr<File> file, std::string path, v1::CheckpointFile description)
      : file_(std::move(file)), path_(std::move(path)), description_(std::move(description)) {}

  absl::StatusOr<int64_t> Size() const override { return description_.bytes(); }

  absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const override {
    const int64_t end = std::min(description_.bytes(), offset + std::ssize(buffer));
    int64_t at = offset;
    while (at < end) {
      GM_RETURN_IF_ERROR(Load(at / kBlockBytes));
      at += static_cast<int64_t>(block_.copy(&buffer[at - offset], end - at, at % kBlockBytes));
    }
    return at - offset;
  }

  absl::Status WriteAt(int64_t /*offset*/, std::string_view /*bytes*/) override {
    return OnlyReads();
  }
  absl::Status Resize(int64_t /*size*/) override { return OnlyReads(); }
  absl::Status Sync() override { return OnlyReads(); }
  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override {
    return OnlyReads();
  }
  std::string Location() const override { return file_->Location(); }

 private:
  absl::Status OnlyReads() const {
    return absl::UnimplementedError(path_ + " is open for checked reads only");
  }

  absl::Status Load(int64_t block) const {
    if (std::exchange(loaded_, -1) != block) {
      block_.resize(std::min(kBlockBytes, description_.bytes() - block * kBlockBytes));
      GM_ASSIGN_OR_RETURN(const int64_t count, file_->ReadAt(block * kBlockBytes, block_));
      if (count != block_.size() || static_cast<uint32_t>(absl::ComputeCrc32c(block_)) !=
                                        description_.crc32c(static_cast<int>(block))) {
        return absl::DataLossError(
            absl::StrCat(path_, " has changed: the checksum of its block ", block, " is wrong"));
      }
    }
    loaded_ = block;
    return absl::OkStatus();
  }

  const std::unique_ptr<File> file_;
  const std::string path_;
  const v1::CheckpointFile description_;
  mutable int64_t loaded_ = -1;
  mutable std::string block_;
};

}  // namespace

absl::StatusOr<v1::CheckpointFile> WriteShard(FileSystem& files, const std::string& directory,
                                              int rank, const std::vector<Piece>& pieces,
                                              PieceBytes read) {
  GM_ASSIGN_OR_RETURN(ChecksummingWriter writer,
                      ChecksummingWriter::Create(files, directory, ShardName(rank)));
  safetensors::Index index;
  std::vector<const safetensors::Entry*> entries;
  for (const auto& [tensor, type, tensor_shape, box] : pieces) {
    v1::CheckpointFile::Piece& piece = *writer.description().add_pieces();
    piece.set_tensor(tensor);
    piece.mutable_tensor_shape()->Assign(tensor_shape.begin(), tensor_shape.end());
    piece.mutable_offset()->Assign(box.offset.begin(), box.offset.end());
    piece.mutable_shape()->Assign(box.shape.begin(), box.shape.end());
    piece.set_key(absl::StrCat(tensor, "@", entries.size()));
    entries.push_back(&(index[piece.key()] = {type, box.shape}));
  }
  GM_RETURN_IF_ERROR(writer.Append(safetensors::LayOut(index)));

  std::vector<size_t> order(pieces.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return entries[i]->offset; });
  for (const size_t i : order) {
    const int64_t size = pieces[i].box.elements() * safetensors::ElementBytes(pieces[i].type);
    for (int64_t at = 0; at < size; at += kBlockBytes) {
      GM_ASSIGN_OR_RETURN(const std::string_view bytes,
                          read(i, {at, std::min(size, at + kBlockBytes)}));
      GM_RETURN_IF_ERROR(writer.Append(bytes));
    }
  }
  return writer.Finish(files, directory);
}

absl::StatusOr<v1::CheckpointFile> WritePlainFile(FileSystem& files, const std::string& directory,
                                                  std::string_view name,
                                                  std::string_view contents) {
  GM_ASSIGN_OR_RETURN(ChecksummingWriter writer,
                      ChecksummingWriter::Create(files, directory, name));
  GM_RETURN_IF_ERROR(writer.Append(contents));
  return writer.Finish(files, directory);
}

absl::StatusOr<std::unique_ptr<File>> OpenChecked(FileSystem& files, const std::string& directory,
                                                  const v1::CheckpointFile& description) {
  const std::string path = JoinPath(directory, description.name());
  absl::StatusOr<std::unique_ptr<File>> file = files.Open(path, FileSystem::Mode::kRead);
  if (absl::IsNotFound(file.status())) return absl::DataLossError(path + " is missing");
  GM_RETURN_IF_ERROR(file.status());
  GM_ASSIGN_OR_RETURN(const int64_t size, (*file)->Size());
  if (size != description.bytes() || CeilDiv(size, kBlockBytes) != description.crc32c_size()) {
    return absl::DataLossError(
        absl::StrCat(path, " has ", size, " bytes, but had ", description.bytes()));
  }
  return std::make_unique<CheckedFile>(*std::move(file), path, description);
}

}  // namespace gradmesh::checkpoint
