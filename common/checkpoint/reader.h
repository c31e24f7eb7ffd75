#ifndef GRADMESH_COMMON_CHECKPOINT_READER_H_
#define GRADMESH_COMMON_CHECKPOINT_READER_H_

#include <map>
#include <memory>
#include <string>

#include "common/checkpoint/files.h"
#include "common/storage/safetensors.h"

namespace gradmesh::checkpoint {

// Reads any box of any tensor, whatever mesh has saved it, and only the blocks that hold it. For
// one thread. DATA_LOSS means that the checkpoint is damaged.
class Reader {
 public:
  static absl::StatusOr<Reader> Open(FileSystem& files, const std::string& directory);

  const v1::CheckpointManifest& manifest() const { return *manifest_; }
  bool Has(const std::string& tensor) const { return pieces_.contains(tensor); }

  // `type` is as in safetensors. The bytes are those of the box alone, in row-major order.
  absl::Status Read(const std::string& tensor, std::string_view type, const Box& box, char* bytes);
  absl::StatusOr<std::string> ReadPlainFile(std::string_view name) const;

 private:
  struct Place {
    const v1::CheckpointFile* file;
    const v1::CheckpointFile::Piece* piece;
  };

  Reader(FileSystem& files, std::string directory)
      : files_(&files), directory_(std::move(directory)) {}

  absl::Status TurnTo(const v1::CheckpointFile& description);

  FileSystem* files_;
  std::string directory_;
  std::unique_ptr<v1::CheckpointManifest> manifest_;
  std::multimap<std::string, Place> pieces_;
  std::map<const v1::CheckpointFile*, safetensors::Index> indexes_;
  // Only one is open, since each holds a block and there may be thousands.
  const v1::CheckpointFile* current_ = nullptr;
  std::unique_ptr<File> file_;
};

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_READER_H_
