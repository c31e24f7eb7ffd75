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

// Matches the words and classes of a job with those of the trained models among its weights.
namespace gradmesh::data {

// Where the positions of one axis of a variable are in the saved tensor.
struct AxisSource {
  static constexpr int64_t kNew = -1;

  int64_t FormerOf(int64_t id) const {
    if (id < std::ssize(former_ids)) return former_ids[id];
    return id < unmoved ? id : kNew;
  }

  std::string feature;
  std::vector<int64_t> former_ids;
  // Without `former_ids`, the first so many stay where they are.
  int64_t unmoved = 0;
};

// How to load a variable whose positions are not those of its saved tensor.
struct Rekeying {
  std::string tensor;
  std::map<int, AxisSource> axes;
  // The variable makes the logit of two classes that have changed places.
  bool negates = false;
};

// By the variable's name. It is an error if the words of a table cannot be matched.
absl::StatusOr<std::map<std::string, Rekeying>> FindRekeyings(
    FileSystem& files, const v1::JobSpec& spec, const v1::DataSummary& data,
    const v1::Program& program, const std::map<std::string, SavedTensor>& saved);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_REKEYING_H_
