// The rewrites that make a step faster, or leaner, than its operators would be one by one. None of
// them changes more than the rounding of the results, and `train.eager` turns them all off.
#ifndef GRADMESH_COMMON_COMPILER_REWRITES_REWRITES_H_
#define GRADMESH_COMMON_COMPILER_REWRITES_REWRITES_H_

#include <algorithm>
#include <cstdint>
#include "common/compiler/rewrites/graph_editor.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Applies all rewrites to the result of Specialize (passes/lowering.h), in the order below. The
// graph then has only the nodes that the target needs. Its objectives may name other values than
// before, which add up to the same losses.
v1::Program Rewritten(v1::Program program, RewriteTarget target);

// Resolves the choices between training and evaluation, reads sizes from the features that have
// them, and turns PyTorch's cross-entropy into ours.
void Simplify(GraphEditor& editor);

// Where a model cuts the last positions off its logits to compare them with the next tokens, this
// pads the labels instead, with weights of zero. The logits then go straight to their loss.
void PadShiftedLabels(GraphEditor& editor);

// Gives each attention, convolution and batch norm its faster kernel. An attention takes grouped
// keys and values before they are repeated, and a batch norm takes the residual sum and the ReLU
// after it.
void FuseLayers(GraphEditor& editor);

// Computes only those positions of sequences that a loss depends on; see packing.cc.
void PackSequences(v1::Program& program, RewriteTarget target);

// Fuses a linear layer that has many classes with its cross-entropy, so that only a chunk of the
// logits exists at a time.
void FuseOutputLayers(GraphEditor& editor);

// With fewer classes than these, the logits are no larger than other activations.
inline constexpr int64_t kLeastFusedClasses = 1024;

// Returns the most tokens in such a chunk. Each chunk reads the weight and adds to its gradient, so
// its logits are at least as large as the weight.
inline int64_t TokensInChunk(int64_t width, int64_t classes) {
  constexpr int64_t kLeastLogits = 1 << 22;
  return std::max({width, kLeastLogits / std::max<int64_t>(1, classes), int64_t{256}});
}

// Joins runs of nodes that work on each row or token by itself into `lowered.fused_rows` nodes.
// Only a CPU has a kernel for those.
void FuseRows(GraphEditor& editor);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_REWRITES_REWRITES_H_
