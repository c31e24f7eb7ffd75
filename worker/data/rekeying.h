// Remaps vocabularies for a warm start. If a job's words or classes have other ids than in the
// trained model that it starts from, the rows of embedding tables and of heads must move with their
// words. The prepare task and the ranks both compute this mapping.

#ifndef GRADMESH_WORKER_DATA_REKEYING_H_
#define GRADMESH_WORKER_DATA_REKEYING_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/storage/weight_files.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::data {

// Maps each position along one axis of a variable to its position in the saved tensor.
struct AxisSource {
  // A new position has no saved values.
  static constexpr int64_t kNew = -1;

  int64_t FormerOf(int64_t id) const {
    if (id < std::ssize(former_ids)) return former_ids[id];
    return id < unmoved ? id : kNew;
  }

  std::string feature;
  std::vector<int64_t> former_ids;
  // If `former_ids` is empty, this many positions at the start stay where they are.
  int64_t unmoved = 0;
};

// Says how to load a variable whose positions differ from those of its saved tensor.
struct Rekeying {
  std::string tensor;
  std::map<int, AxisSource> axes;
  // If true, the variable computes a binary logit whose two classes have changed places, so its
  // values are negated.
  bool negates = false;
};

// Returns the variables that need remapping, by name. Returns INVALID_ARGUMENT if the words of an
// embedding table cannot be matched.
absl::StatusOr<std::map<std::string, Rekeying>> FindRekeyings(
    FileSystem& files, const v1::JobSpec& spec, const v1::DataSummary& data,
    const v1::Program& program, const std::map<std::string, SavedTensor>& saved);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_REKEYING_H_
