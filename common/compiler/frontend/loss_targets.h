#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_TARGETS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_TARGETS_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Builds what one loss is compared with: its labels, and the mask of the losses that count. The two
// belong together, since an ignored label extends the mask, and a masked label may hold anything.
//
// Call either AddLabels or, for a loss without labels, AddMask, once. Errors are INVALID_ARGUMENT.
// All arguments of the constructor must outlive the object.
class LossTargets {
 public:
  // `given_mask` is the mask that the job or the exported module names.
  LossTargets(const v1::LossSpec& spec, const v1::DataSpec& data, const GraphValue& output,
              const std::optional<GraphValue>& given_mask, GraphBuilder& graph)
      : spec_(spec), data_(data), output_(output), given_mask_(given_mask), graph_(graph) {}

  // Checks the labels, and returns them with this shape and type. INT64 means class ids. Labels may
  // have or lack a trailing dimension of 1, but beyond that they never broadcast.
  absl::StatusOr<GraphValue> AddLabels(const Shape& wanted, v1::DataType type);

  // Joins the masks of the layers, of the job and of the padding, for losses of this shape.
  absl::Status AddMask(const Shape& losses);

  // Returns a BOOL in the shape of the losses that is true for those that count, or nothing if all
  // do.
  const std::optional<GraphValue>& mask() const { return mask_; }

 private:
  void JoinMask(const GraphValue& mask);

  const v1::LossSpec& spec_;
  const v1::DataSpec& data_;
  const GraphValue& output_;
  const std::optional<GraphValue>& given_mask_;
  GraphBuilder& graph_;

  std::optional<GraphValue> mask_;
  // The mask leaves out more than padding, so labels in the data may be invalid.
  bool masks_data_ = false;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_TARGETS_H_
