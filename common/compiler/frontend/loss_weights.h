#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_WEIGHTS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_WEIGHTS_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Gives the class of each loss, which `class_weight` needs.
struct LossClasses {
  // Only a cross-entropy with one class for each loss has these. Their shape is that of the losses.
  std::optional<GraphValue> ids;
  int64_t count = 2;
};

// Multiplies the sample weights, the mask and the class weights into one factor for each loss, and
// sets the objective's weights, mask and divisor. As in Keras, an evaluation has no class weights.
// Returns INVALID_ARGUMENT if the job's weights do not fit the losses.
absl::Status AddLossWeights(const v1::LossSpec& spec, const v1::DataSpec& data, const Shape& losses,
                            std::optional<GraphValue> mask, const LossClasses& classes,
                            GraphBuilder& graph, v1::Objective& objective);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_WEIGHTS_H_
