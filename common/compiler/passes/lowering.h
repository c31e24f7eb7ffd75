#ifndef GRADMESH_COMMON_COMPILER_PASSES_LOWERING_H_
#define GRADMESH_COMMON_COMPILER_PASSES_LOWERING_H_

#include <vector>

#include "common/compiler/ir/analysis.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

// Turns a Program and a Plan into the blocks that every rank runs. Nodes, values and variables are
// named by their positions in the Program.
namespace gradmesh {

struct Instruction {
  int node = 0;
  // The values that nothing needs after this node.
  std::vector<int> last_uses;
};

// Blocks run forward in order and backward in reverse. Autograd never crosses the edge of one, so
// that variables can be gathered and gradients exchanged between them.
struct Block {
  std::vector<Instruction> instructions;
  // Results of earlier blocks that this one reads.
  std::vector<int> inputs;
  // Results of this block that a later one or the caller reads.
  std::vector<int> outputs;
  // The values that stand for the variables it uses, tables apart.
  std::vector<int> variables;
  // Variables whose gradients are complete after its backward pass, and are all-reduced together.
  std::vector<std::vector<int>> buckets;
};

// A rank reads this many batches before it needs them.
inline constexpr int kBatchesAhead = 4;

// The Program as ranks run it: with its collectives on activations, and in the job's precision.
v1::Program Specialize(const v1::Program& program, const v1::Plan& plan,
                       const v1::TrainSpec& train);

// `program` is the result of Specialize. Nodes that the wanted values do not need are left out.
// There is always at least one block.
std::vector<Block> Lower(const v1::Program& program, const v1::Plan& plan, const Wanted& wanted);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_LOWERING_H_
