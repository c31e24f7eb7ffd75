#ifndef GRADMESH_COMMON_COMPILER_PASSES_LOWERING_H_
#define GRADMESH_COMMON_COMPILER_PASSES_LOWERING_H_

#include <vector>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/rewrites/graph_editor.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

// Turns a Program and a Plan into the blocks that every rank runs. Specialize and Compile rewrite
// the graph, and Lower cuts it up. The planner runs the same steps to estimate a Plan's cost.
// Nodes, values and variables are named by their positions in the Program.
namespace gradmesh {

struct Instruction {
  int node = 0;
  // No later node reads these values, so the executor frees them after this node.
  std::vector<int> last_uses;
};

// A block is a run of consecutive nodes. It is the unit of FSDP's all-gathers and of activation
// checkpointing. Blocks run forward in order and backward in reverse. Autograd never crosses the
// edge of a block, so that collectives can run between blocks.
struct Block {
  std::vector<Instruction> instructions;
  // The block reads these results of earlier blocks, and these given values.
  std::vector<int> inputs;
  // A later block, or the caller, reads these results of the block.
  std::vector<int> outputs;
  // These values stand for the variables that the block uses, except for embedding tables.
  std::vector<int> variables;
  // Each bucket lists replicated variables whose gradients are all-reduced together, as in DDP.
  // Their gradients are complete after this block's backward pass.
  std::vector<std::vector<int>> buckets;
};

// A rank prefetches this many batches.
inline constexpr int kBatchesAhead = 4;

// Returns the Program as ranks run it: with the global batch where rows mix, with tensor
// parallelism, and in the job's precision.
v1::Program Specialize(const v1::Program& program, const v1::Plan& plan,
                       const v1::TrainSpec& train);

// Returns the result of Specialize as it runs for one target: packed and fused, unless the job is
// eager.
v1::Program Compile(v1::Program specialized, const v1::TrainSpec& train, RewriteTarget target);

// Cuts the result of Specialize or Compile into at least one block. Leaves out the nodes that the
// wanted values do not depend on.
std::vector<Block> Lower(const v1::Program& program, const v1::Plan& plan,
                         const RequestedValues& wanted);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_LOWERING_H_
