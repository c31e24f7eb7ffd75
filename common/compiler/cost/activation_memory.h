#ifndef GRADMESH_COMMON_COMPILER_COST_ACTIVATION_MEMORY_H_
#define GRADMESH_COMMON_COMPILER_COST_ACTIVATION_MEMORY_H_

#include <vector>

#include "common/compiler/cost/value_sizes.h"
#include "common/compiler/passes/lowering.h"

namespace gradmesh {

struct ActivationOptions {
  // With activation checkpointing, only the values that cross the edges of blocks stay in memory.
  bool checkpoints_activations = false;
  // A CPU may lack 16-bit instructions, and then computes any product on float32 copies.
  bool on_cpu = true;
};

// Returns, for each instruction, the bytes of activations that exist while it runs: all that
// autograd has saved so far, and the values or gradients around it. The registry says what each
// operator saves.
std::vector<SizeByRows> ActivationBytes(const v1::Graph& graph, const std::vector<Block>& blocks,
                                        const ValueSizes& sizes, ActivationOptions options);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_COST_ACTIVATION_MEMORY_H_
