// Writes and reads the individual files of a checkpoint, with their checksums. Each rank writes its
// shards of all tensors into one safetensors file. folder.h commits the files as a checkpoint.

#ifndef GRADMESH_COMMON_CHECKPOINT_FILES_H_
#define GRADMESH_COMMON_CHECKPOINT_FILES_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/box.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/checkpoint.pb.h"

namespace gradmesh::checkpoint {

// Each block of this size has its own checksum.
inline constexpr int64_t kBlockBytes = 4 << 20;

// These functions name the global tensors of a variable: its weights, its weights at the best
// evaluation, and each tensor of its optimizer state.
inline std::string WeightsOf(const std::string& variable) { return "weights/" + variable; }
inline std::string BestOf(const std::string& variable) { return "best/" + variable; }
inline std::string OptimizerStateName(const std::string& variable, size_t index) {
  return "slot" + std::to_string(index) + "/" + variable;
}

// Returns the name of the file that holds a rank's shards.
inline std::string ShardName(int rank) { return "rank-" + std::to_string(rank) + ".safetensors"; }

// One rank's shard of a global tensor.
struct Piece {
  std::string tensor;
  std::string type;  // A safetensors dtype, such as "F32".
  std::vector<int64_t> tensor_shape;
  Box box;
};

// Supplies a range of at most kBlockBytes of one piece's bytes. They must stay valid until the next
// call.
using PieceBytes = absl::FunctionRef<absl::StatusOr<std::string_view>(size_t piece, Range bytes)>;

// WriteShard and WritePlainFile return the file's entry for the manifest, once the file would
// survive a power cut. After an error they leave nothing behind.
absl::StatusOr<v1::CheckpointFile> WriteShard(FileSystem& files, const std::string& directory,
                                              int rank, const std::vector<Piece>& pieces,
                                              PieceBytes read);
absl::StatusOr<v1::CheckpointFile> WritePlainFile(FileSystem& files, const std::string& directory,
                                                  std::string_view name, std::string_view contents);

// Opens a file for reading, such that each read verifies the checksums of the blocks that it
// touches. Opening and reading return DATA_LOSS if the file is missing or has changed. The result
// is not thread-safe.
absl::StatusOr<std::unique_ptr<File>> OpenChecked(FileSystem& files, const std::string& directory,
                                                  const v1::CheckpointFile& description);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_FILES_H_
