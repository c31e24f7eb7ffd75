#ifndef GRADMESH_COMMON_CHECKPOINT_FILES_H_
#define GRADMESH_COMMON_CHECKPOINT_FILES_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/box.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/checkpoint.pb.h"

// The files of a checkpoint, with their checksums.
namespace gradmesh::checkpoint {

inline constexpr int64_t kBlockBytes = 4 << 20;

inline std::string WeightsOf(const std::string& variable) { return "weights/" + variable; }
inline std::string BestOf(const std::string& variable) { return "best/" + variable; }
inline std::string OptimizerStateName(const std::string& variable, size_t slot) {
  return "slot" + std::to_string(slot) + "/" + variable;
}

inline std::string ShardName(int rank) { return "rank-" + std::to_string(rank) + ".safetensors"; }

struct Piece {
  std::string tensor;
  std::string type;  // As in safetensors.
  std::vector<int64_t> tensor_shape;
  Box box;
};

// Gives some of the bytes of one piece, at most kBlockBytes. They must last until the next call.
using PieceBytes = absl::FunctionRef<absl::StatusOr<std::string_view>(size_t piece, Range bytes)>;

// These two return once the file, and its name in the folder, would outlast a power cut.
absl::StatusOr<v1::CheckpointFile> WriteShard(FileSystem& files, const std::string& directory,
                                              int rank, const std::vector<Piece>& pieces,
                                              PieceBytes read);
absl::StatusOr<v1::CheckpointFile> WritePlainFile(FileSystem& files, const std::string& directory,
                                                  std::string_view name, std::string_view contents);

// A file whose reads check the blocks that they touch. For one thread. Here and there, DATA_LOSS
// means that it is missing or not as it was written.
absl::StatusOr<std::unique_ptr<File>> OpenChecked(FileSystem& files, const std::string& directory,
                                                  const v1::CheckpointFile& description);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_FILES_H_
