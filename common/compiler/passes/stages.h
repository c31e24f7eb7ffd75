#ifndef GRADMESH_COMMON_COMPILER_PASSES_STAGES_H_
#define GRADMESH_COMMON_COMPILER_PASSES_STAGES_H_

#include <set>
#include <vector>

#include "common/compiler/passes/lowering.h"

// Cuts a graph with global nodes (global_batch.h) into stages, for a batch that runs as several
// micro-batches. An exchange then cannot finish within one run of the graph, since it needs the
// rows of all micro-batches. A global node belongs to stage N if the longest path to it passes N
// exchanges.
namespace gradmesh {

// The blocks of a stage take the totals of exchanges, and the results of earlier stages, as given.
struct Stage {
  // These nodes are the exchanges with which the stage begins. Stage 0 has none.
  std::vector<int> exchanges;
  // These blocks compute one micro-batch's terms, which are the inputs of the exchanges.
  std::vector<Block> term_blocks;
  // These blocks run once for the batch, and compute the `results` that other blocks read.
  std::vector<Block> global_blocks;
  std::vector<int> results;
  // These totals pass a gradient back to a variable. `gradient_blocks` computes only their terms.
  std::set<int> differentiated;
  std::vector<Block> gradient_blocks;
};

// Holds the ways to compute one set of values.
struct Schedule {
  // These blocks compute everything, if the batch is one micro-batch or if there are no stages.
  std::vector<Block> blocks;
  // There are stages only if the values need an exchange or a global node.
  std::vector<Stage> stages;
  // These blocks compute the values for one micro-batch, after all stages have run.
  std::vector<Block> local_blocks;
};

// Takes the same arguments as Lower.
Schedule LowerInStages(const v1::Program& program, const v1::Plan& plan,
                       const RequestedValues& wanted);

// Returns the most exchanges on any path to the wanted values.
int ExchangeDepth(const v1::Graph& graph, const RequestedValues& wanted);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_STAGES_H_
