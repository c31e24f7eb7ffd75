#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_CLASS_WEIGHTS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_CLASS_WEIGHTS_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"

// Resolves the keys of a loss's `class_weight` to class ids.
namespace gradmesh {

inline bool HasClassWeights(const v1::LossSpec& loss) {
  return !loss.class_weight().empty() || !loss.class_weight_by_name().empty();
}

// Returns the weight of each of an output's `count` classes, which is 1 unless the job states it.
// The keys are labels as the data spells them, so each is looked up among the classes of a label or
// category feature. Returns INVALID_ARGUMENT for an unknown class, or one that is named twice.
absl::StatusOr<std::vector<double>> WeightsOfClasses(const v1::LossSpec& loss,
                                                     const v1::Feature& feature,
                                                     const v1::FeatureSummary& labels,
                                                     int64_t count);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_CLASS_WEIGHTS_H_
