#ifndef GRADMESH_COMMON_COMPILER_IR_KNOWN_SIZES_H_
#define GRADMESH_COMMON_COMPILER_IR_KNOWN_SIZES_H_

#include <algorithm>
#include <cstdint>

#include "gradmesh/v1/data.pb.h"

// A job may leave out sizes such as the rows of an embedding table or the length of a position
// embedding. These functions give the defaults, from the training rows and the initial weights.
// Evaluation rows play no part, so that they cannot change the model's shape.
namespace gradmesh {

inline int64_t LargestKnownId(const v1::FeatureSummary& ids) {
  if (ids.larger_in_evaluation() > 0) return ids.largest_in_training();
  return std::max(ids.largest_in_training(), static_cast<int64_t>(ids.largest().value()));
}

// The feature must hold lists.
inline int64_t LongestKnownRow(const v1::FeatureSummary& lists) {
  return lists.longest_in_training() > 0 ? lists.longest_in_training() : lists.shape(0);
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_KNOWN_SIZES_H_
