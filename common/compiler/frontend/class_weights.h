#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_CLASS_WEIGHTS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_CLASS_WEIGHTS_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

inline bool HasClassWeights(const v1::LossSpec& loss) {
  return !loss.class_weight().empty() || !loss.class_weight_by_name().empty();
}

// Returns the weight of each of an output's `count` classes. The keys of `class_weight` are labels
// as the data has them, so each is looked up among the classes of a label or a category.
absl::StatusOr<std::vector<double>> WeightsOfClasses(const v1::LossSpec& loss,
                                                     const v1::Feature& feature,
                                                     const v1::FeatureSummary& labels,
                                                     int64_t count);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_CLASS_WEIGHTS_H_
