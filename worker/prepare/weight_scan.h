// Reads the values of a job's initial weights once, for their digest, checksums and range.

#ifndef GRADMESH_WORKER_PREPARE_WEIGHT_SCAN_H_
#define GRADMESH_WORKER_PREPARE_WEIGHT_SCAN_H_

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/storage/weight_files.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::prepare {

// The Python client gives this suffix to the values of a model in memory. A script may draw those
// anew each time, so only the file's name counts, in which the client identifies a pretrained base.
inline constexpr std::string_view kInMemorySuffix = ".in-memory.safetensors";

struct ScannedWeights {
  SavedTensors tensors;
  // The digest depends on the tensors alone, so the weights may move or be sharded otherwise.
  std::string digest;
  // The largest magnitude in each tensor of floats, or NaN if the tensor has one.
  std::map<std::string, double> largest;
};

// Reads `tensors`, which are those of `model.weights`. Returns INVALID_ARGUMENT if a file of those
// weights has a checksum that is wrong.
absl::StatusOr<ScannedWeights> ScanWeights(FileSystem& files, const v1::ModelSpec& model,
                                           SavedTensors tensors);

// Refuses weights that would give a variable NaN or an infinity. The buffers of an exported module
// may hold infinities, as attention masks do.
absl::Status CheckFinite(const ScannedWeights& weights, const v1::Program& program,
                         bool is_exported);

}  // namespace gradmesh::prepare

#endif  // GRADMESH_WORKER_PREPARE_WEIGHT_SCAN_H_
