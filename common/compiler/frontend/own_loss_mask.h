#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_OWN_LOSS_MASK_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_OWN_LOSS_MASK_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"

// Finds the positions that count in a module's own loss, where the module leaves some out after its
// loss function, as in `(losses * mask).sum() / mask.sum()`.
//
// A mask here is a BOOL with the positions in the order of the losses, though it may have another
// shape. No mask stands for all positions.
namespace gradmesh {

using PositionMask = std::optional<GraphValue>;

struct CountedLosses {
  PositionMask mask;
  // If set, the output still has one loss for each position, in the same order.
  bool are_output = false;
  // If set, the output depends on the losses only through scalars, such as their mean.
  bool are_fully_reduced = true;
};

// Follows the result of a loss function, `losses`, to `output`. `nodes` are those that an
// evaluation of the output runs, in order. `is_learned` says which values depend on weights; those
// scale a loss, as in a focal loss, and never mask it. Returns INVALID_ARGUMENT if the losses are
// rearranged in a way that cannot be followed.
absl::StatusOr<CountedLosses> FindCountedLosses(int losses, int output,
                                                const std::vector<const v1::Node*>& nodes,
                                                const std::vector<bool>& is_learned,
                                                GraphBuilder& graph);

// Returns the mask of the positions that both masks count.
PositionMask BothMasks(const PositionMask& a, const PositionMask& b, GraphBuilder& graph);

// Broadcasts a BOOL to the shape of `like`.
GraphValue BroadcastMask(const GraphValue& mask, const GraphValue& like, GraphBuilder& graph);

// Returns whether a node's result has the elements of its first input, in the same order.
bool KeepsElements(const v1::Node& node);

// Reshapes `x` to the shape of `like`, which must have as many elements.
GraphValue ReshapedLike(const GraphValue& x, const GraphValue& like, GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_OWN_LOSS_MASK_H_
