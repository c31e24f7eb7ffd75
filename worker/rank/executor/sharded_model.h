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

// The record of one forward pass: its results, and what its backward pass needs.
struct Tape {
  struct BlockRecord {
    // The maps are keyed by the graph's values. Input tensors are autograd leaves, and outputs are
    // still attached to the block's autograd graph. Under activation checkpointing, only the inputs
    // are kept.
    std::map<int, c10::IValue> inputs;
    std::map<int, at::Tensor> outputs;
    std::vector<TableLeaf> table_leaves;
  };

  at::Tensor At(int value) const { return frame[value].toTensor().detach(); }

  Pass pass;
  Frame frame;
  std::vector<BlockRecord> blocks;
};

// Gradients of the objective, keyed by the graph's values.
using Gradients = std::map<int, at::Tensor>;

// One rank's part of a model: its shards of the variables, and the forward and backward passes over
// the lowered Program. The graph is cut into blocks, each with its own autograd graph, so that
// between blocks the model can gather and free FSDP weights, recompute activations and start
// all-reduces.
//
// The passes contain collectives, so all ranks must make the same calls together, each from the
// thread that called Create.
class ShardedModel {
 public:
  // The shards hold zeros at first; see LoadModel in checkpoint/weights_file.h. `context` must
  // outlive the model.
  static absl::StatusOr<std::unique_ptr<ShardedModel>> Create(const v1::Program& program,
                                                              const v1::TrainSpec& train,
                                                              const RankContext& context);

  const Shards& shards() const { return shards_; }

  // Returns the graph as ranks run it, with its collectives and in the job's precision.
  const v1::Graph& graph() const { return program_.graph(); }

  // These three passes compute the values of TrainingResults, DivisorResults and EvaluationResults.
  // Only Forward records what Backward needs. The batch must outlive the tape.
  absl::StatusOr<Tape> Forward(const Batch& batch, uint64_t random_key);
  absl::StatusOr<Tape> ForwardForDivisors(const Batch& batch, uint64_t random_key) {
    return Run(counting_blocks_, {batch, /*training=*/true, random_key});
  }
  absl::StatusOr<Tape> Evaluate(const Batch& batch) { return Run(evaluation_blocks_, {batch}); }

  // Adds one micro-batch's gradients to those in the shards. `gradients` seeds the pass at the
  // losses. With `ends_step`, it also sums the data-parallel (DDP) gradients over all ranks, bucket
  // by bucket, while earlier blocks still run. parameters/shard.h says where the other gradients
  // are summed.
  absl::Status Backward(Tape tape, Gradients gradients, bool ends_step);

 private:
  ShardedModel(const v1::Program& program, const v1::TrainSpec& train, const RankContext& context);

  absl::StatusOr<Tape> Run(const std::vector<Block>& blocks, Pass pass);
  Frame FrameWithFeeds(const Batch& batch) const;
  // Acquire and Release enclose the use of a block's variables. `next` is the block that runs next,
  // whose variables are prefetched or kept, or null.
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
  // These two are indexed by the graph's values, and are null where a value is no such variable.
  std::vector<DenseShard*> dense_;
  std::vector<Shard*> by_value_;
  // Under tensor parallelism, these variables get gradients from other ranks' rows too.
  std::set<const Shard*> uses_group_rows_;
  std::optional<Interpreter> interpreter_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EXECUTOR_SHARDED_MODEL_H_
