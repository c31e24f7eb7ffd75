#ifndef GRADMESH_WORKER_RANK_EXECUTOR_BATCH_PASSES_H_
#define GRADMESH_WORKER_RANK_EXECUTOR_BATCH_PASSES_H_

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "worker/rank/executor/sharded_model.h"

// These functions run a model on all micro-batches of one batch, and call back once for each. All
// ranks must call them together, with equally many micro-batches.
//
// A model that mixes the rows of several micro-batches runs in stages (passes/stages.h in the
// compiler), with the gradient cache of GradCache (Gao et al., 2021). Each stage runs the
// micro-batches without gradients to get the totals of its exchanges, and then its global nodes
// once. The backward pass of a stage yields the gradient of each total, with which the
// micro-batches run again. So only one micro-batch's activations exist at any time.
namespace gradmesh::rank {

using TapeVisitor = absl::FunctionRef<absl::Status(const Tape&)>;

// These two compute the values of EvaluationResults and of DivisorResults.
absl::Status EvaluateBatch(ShardedModel& model, std::span<const Batch> batches, TapeVisitor visit);
absl::Status CountBatch(ShardedModel& model, std::span<const Batch> batches, uint64_t random_key,
                        TapeVisitor visit);

// Leaves the batch's gradients in the model's shards, with the data-parallel ones summed over the
// ranks. `visit` gets the values of TrainingResults.
absl::Status TrainOnBatch(ShardedModel& model, std::span<const Batch> batches, uint64_t random_key,
                          const LossSeeder& seeder, absl::FunctionRef<absl::Status(Tape&)> visit);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EXECUTOR_BATCH_PASSES_H_
