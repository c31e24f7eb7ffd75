#ifndef GRADMESH_WORKER_RANK_EXECUTOR_SHARDED_MODEL_H_
#define GRADMESH_WORKER_RANK_EXECUTOR_SHARDED_MODEL_H_

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "common/compiler/passes/lowering.h"
#include "worker/rank/executor/interpreter.h"
#include "worker/rank/parameters/dense_shard.h"

namespace gradmesh::rank {

// A forward pass: its results, and what its backward pass needs.
struct Tape {
  struct BlockRecord {
    // By value: its inputs, whose tensors are leaves, and its outputs as autograd knows them. A
    // block that will be computed again has only the inputs.
    std::map<int, c10::IValue> inputs;
    std::map<int, at::Tensor> outputs;
    std::vector<TableLeaf> table_leaves;
  };

  at::Tensor At(int value) const { return frame[value].toTensor().detach(); }

  Pass pass;
  Frame frame;
  std::vector<BlockRecord> blocks;
};

// Gradients of the objective, by value.
using Gradients = std::map<int, at::Tensor>;

// A Program on one rank: its shards, and the passes over its blocks. All ranks must make the same
// calls together.
class ShardedModel {
 public:
  // The shards hold zeros at first.
  static absl::StatusOr<std::unique_ptr<ShardedModel>> Create(const v1::Program& program,
                                                              const v1::TrainSpec& train,
                                                              const RankContext& context);

  const Shards& shards() const { return shards_; }

  // With its collectives.
  const v1::Graph& graph() const { return program_.graph(); }

  // These give the values of TrainingResults, DivisorResults and EvaluationResults. The batch must
  // outlive the tape.
  absl::StatusOr<Tape> Forward(const Batch& batch, uint64_t random_key);
  absl::StatusOr<Tape> ForwardForDivisors(const Batch& batch, uint64_t random_key) {
    return Run(counting_blocks_, {batch, /*training=*/true, random_key});
  }
  absl::StatusOr<Tape> Evaluate(const Batch& batch) { return Run(evaluation_blocks_, {batch}); }

  // Adds to the gradients in the shards. If it ends a step, it sums those of replicas over all
  // ranks.
  absl::Status Backward(Tape tape, Gradients gradients, bool ends_step);

 private:
  ShardedModel(const v1::Program& program, const v1::TrainSpec& train, const RankContext& context);

  absl::StatusOr<Tape> Run(const std::vector<Block>& blocks, Pass pass);
  Frame FrameWithFeeds(const Batch& batch) const;
  // These two enclose the use of a block's variables. `next` is null or the block that follows.
  absl::Status Acquire(const Block& block, const Block* next);
  void Release(const Block& block, const Block* next);
  absl::StatusOr<Tape::BlockRecord> RunBlock(const Block& block, Pass& pass, Frame& frame) const;
  absl::Status Recompute(const Block& block, const Pass& first, Tape::BlockRecord& record) const;
  void DetachOutputs(const Block& block, Frame& frame, Tape::BlockRecord& record) const;
  absl::Status BackwardBlock(const Block& block, const Block* next, Tape::BlockRecord record,
                             const Batch& batch, Gradients& gradients);
  absl::Status ReduceGradients(const Block& block);

  const v1::Program program_;
  const RankContext& context_;
  const std::vector<Block> training_blocks_;
  const std::vector<Block> evaluation_blocks_;
  const std::vector<Block> counting_blocks_;
  Shards shards_;
  // By value; null for other values.
  std::vector<DenseShard*> dense_;
  std::vector<Shard*> by_value_;
  // The variables whose gradients come from other ranks' rows too.
  std::set<const Shard*> see_group_rows_;
  std::optional<Interpreter> interpreter_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EXECUTOR_SHARDED_MODEL_H_
