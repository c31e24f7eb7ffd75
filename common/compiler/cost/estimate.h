#ifndef GRADMESH_COMMON_COMPILER_COST_ESTIMATE_H_
#define GRADMESH_COMMON_COMPILER_COST_ESTIMATE_H_

#include <cstdint>
#include <vector>

#include "common/compiler/cost/value_sizes.h"
#include "common/compiler/passes/lowering.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Estimates the memory and the communication of a Plan from shapes alone. It lowers the Program as
// ranks would, and assumes the longest rows and ids that never repeat. Lowering is the slow part,
// so the constructor does it once for all micro-batch sizes.
class CostModel {
 public:
  // `state_counts` is the result of OptimizerStateCounts. `spec` and `program` must outlive this.
  CostModel(const v1::JobSpec& spec, const v1::DataSummary& data, const v1::Program& program,
            const std::vector<int>& state_counts, v1::Plan plan);

  const v1::Plan& plan() const { return plan_; }
  void set_micro_batch_rows(int64_t rows) { plan_.set_micro_batch_rows(rows); }

  // Rank 0 has the largest shard of every variable, so its memory decides whether a plan fits.
  // The result lists only that rank, and no variables.
  v1::Estimate EstimateFullestRank() const;
  v1::Estimate EstimateAllRanks() const;

 private:
  // Holds what one block needs for its variables while it runs, in bytes.
  struct BlockCost {
    // FSDP all-gathers these weights.
    double gathered = 0;
    // Mixed precision makes 16-bit copies of the other weights.
    double cast = 0;
    // These gradients exist beside the stored ones: always, and only with several micro-batches.
    double gradients = 0;
    double accumulated_gradients = 0;
  };

  struct VariableCost {
    // This many ranks hold different shards.
    int shards = 1;
    // A rank keeps this much for each element of its shard.
    double weight_bytes = 0;
    double gradient_bytes = 0;
    double state_bytes = 0;
    int64_t elements_on_first_rank = 0;
    // A micro-batch reads this many rows of an embedding table.
    SizeByRows ids;
  };

  void CostBlocks(const v1::Program& compiled, const std::vector<Block>& blocks,
                  const ValueSizes& sizes);
  v1::Estimate EstimateRanks(int ranks) const;

  const v1::Program& program_;
  v1::Plan plan_;
  const int64_t step_rows_;
  std::vector<VariableCost> variables_;
  std::vector<BlockCost> blocks_;
  std::vector<SizeByRows> activations_;
  SizeByRows input_bytes_;
  // FSDP and tensor parallelism send this much in each micro-batch.
  SizeByRows sent_per_micro_batch_;
  // The exchanges of a model that mixes rows send this much in each step. Each level of them runs
  // the micro-batches once more.
  double exchanged_per_step_ = 0;
  int exchange_depth_ = 0;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_COST_ESTIMATE_H_
