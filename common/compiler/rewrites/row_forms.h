// Describes the nodes that `lowered.fused_rows` may hold. A tensor's dynamic dimensions count its
// *items*, which are rows or tokens, and its fixed dimensions are the shape of each item. A fused
// node computes each item of its results from the same item of its inputs. A tensor with no dynamic
// dimension, such as a weight, is the same for all items.
#ifndef GRADMESH_COMMON_COMPILER_REWRITES_ROW_FORMS_H_
#define GRADMESH_COMMON_COMPILER_REWRITES_ROW_FORMS_H_

#include "common/compiler/ir/shape.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

enum class RowForm {
  kNone,
  // The result has the input's elements, perhaps in another type.
  kCopy,
  kReshape,
  kExpand,
  // The result has elements of the inputs in places that depend only on sizes and on indices.
  kRearrange,
  kFunction,
  kArithmetic,
  kSelect,
  kSum,
  kNormalize,
  kDropout,
  kLinear,
  kProduct,
  kLoss,
};

// Returns the dynamic dimensions of a value, in order.
Shape ItemsOf(const v1::Value& value);

// Returns kNone if the node cannot be fused.
RowForm RowFormOf(const v1::Graph& graph, const v1::Node& node);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_REWRITES_ROW_FORMS_H_
