// Reads tensors from a sharded checkpoint, and so reshards them for any mesh.

#ifndef GRADMESH_COMMON_CHECKPOINT_READER_H_
#define GRADMESH_COMMON_CHECKPOINT_READER_H_

#include <map>
#include <memory>
#include <string>

#include "common/checkpoint/files.h"
#include "common/storage/safetensors.h"

namespace gradmesh::checkpoint {

// Assembles any box of any tensor from the shards that overlap it, and reads only the blocks that
// hold it. DATA_LOSS means that the checkpoint is damaged. A Reader is not thread-safe, and `files`
// must outlive it.
class Reader {
 public:
  static absl::StatusOr<Reader> Open(FileSystem& files, const std::string& directory);

  const v1::CheckpointManifest& manifest() const { return *manifest_; }
  bool Has(const std::string& tensor) const { return pieces_.contains(tensor); }

  // Fills `bytes` with the box's elements in row-major order. `type` is the safetensors dtype that
  // the tensor was saved in; nothing is converted.
  absl::Status Read(const std::string& tensor, std::string_view type, const Box& box, char* bytes);
  // Returns a file that holds no shards, such as the Program.
  absl::StatusOr<std::string> ReadPlainFile(std::string_view name) const;

 private:
  struct Place {
    const v1::CheckpointFile* file;
    const v1::CheckpointFile::Piece* piece;
  };

  Reader(FileSystem& files, std::string directory)
      : files_(&files), directory_(std::move(directory)) {}

  absl::Status SwitchToFile(const v1::CheckpointFile& description);

  FileSystem* files_;
  std::string directory_;
  std::unique_ptr<v1::CheckpointManifest> manifest_;
  std::multimap<std::string, Place> pieces_;
  std::map<const v1::CheckpointFile*, safetensors::Index> indexes_;
  // Only one file is open at a time, since each buffers a block and there may be thousands.
  const v1::CheckpointFile* current_ = nullptr;
  std::unique_ptr<File> file_;
};

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_READER_H_
