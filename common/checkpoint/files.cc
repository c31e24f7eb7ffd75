#include "common/checkpoint/files.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "common/base/status.h"
#include "common/storage/checksums.h"
#include "common/storage/safetensors.h"

namespace gradmesh::checkpoint {
namespace {

class ChecksummingWriter {
 public:
  static absl::StatusOr<ChecksummingWriter> Create(FileSystem& files, const std::string& path,
                                                   int64_t bytes) {
    ChecksummingWriter writer;
    writer.name_ = FileName(path);
    GM_ASSIGN_OR_RETURN(writer.file_, files.Create(path, bytes));
    return writer;
  }

  absl::Status Append(std::string_view bytes) {
    checksums_.Add(bytes);
    return file_->Append(bytes);
  }

  // Returns `description` with the file's name, size and checksums added.
  absl::StatusOr<v1::CheckpointFile> Commit(v1::CheckpointFile description = {}) {
    GM_RETURN_IF_ERROR(file_->Commit());
    description.set_name(name_);
    description.set_bytes(checksums_.bytes());
    description.mutable_crc32c()->Assign(checksums_.values().begin(), checksums_.values().end());
    return description;
  }

 private:
  std::string name_;
  std::unique_ptr<Writer> file_;
  BlockChecksums checksums_{kBlockBytes};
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

  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override {
    return absl::UnimplementedError(path_ + " is open for checked reads only");
  }
  std::string Location() const override { return file_->Location(); }

 private:
  absl::Status Load(int64_t block) const {
    if (std::exchange(loaded_, -1) != block) {
      block_.resize(std::min(kBlockBytes, description_.bytes() - block * kBlockBytes));
      GM_ASSIGN_OR_RETURN(const int64_t count, file_->ReadAt(block * kBlockBytes, block_));
      if (count != block_.size() ||
          ChecksumOf(block_) != description_.crc32c(static_cast<int>(block))) {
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
  v1::CheckpointFile description;
  int64_t tensor_bytes = 0;
  safetensors::Index index;
  std::vector<const safetensors::Entry*> entries;
  for (const auto& [tensor, type, tensor_shape, box] : pieces) {
    v1::CheckpointFile::Piece& piece = *description.add_pieces();
    piece.set_tensor(tensor);
    piece.mutable_tensor_shape()->Assign(tensor_shape.begin(), tensor_shape.end());
    piece.mutable_offset()->Assign(box.offset.begin(), box.offset.end());
    piece.mutable_shape()->Assign(box.shape.begin(), box.shape.end());
    piece.set_key(absl::StrCat(tensor, "@", entries.size()));
    entries.push_back(&(index[piece.key()] = {type, box.shape}));
    tensor_bytes += safetensors::BytesOf(*entries.back());
  }
  const std::string header = safetensors::LayOut(index);
  GM_ASSIGN_OR_RETURN(ChecksummingWriter writer,
                      ChecksummingWriter::Create(files, JoinPath(directory, ShardName(rank)),
                                                 std::ssize(header) + tensor_bytes));
  GM_RETURN_IF_ERROR(writer.Append(header));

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
  return writer.Commit(std::move(description));
}

absl::StatusOr<v1::CheckpointFile> WritePlainFile(FileSystem& files, const std::string& directory,
                                                  std::string_view name,
                                                  std::string_view contents) {
  GM_ASSIGN_OR_RETURN(
      ChecksummingWriter writer,
      ChecksummingWriter::Create(files, JoinPath(directory, name), std::ssize(contents)));
  GM_RETURN_IF_ERROR(writer.Append(contents));
  return writer.Commit();
}

absl::StatusOr<std::unique_ptr<File>> OpenChecked(FileSystem& files, const std::string& directory,
                                                  const v1::CheckpointFile& description) {
  const std::string path = JoinPath(directory, description.name());
  absl::StatusOr<std::unique_ptr<File>> file = files.Open(path);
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
