#ifndef GRADMESH_WORKER_RANK_EXECUTOR_SHARDED_MODEL_H_
#define GRADMESH_WORKER_RANK_EXECUTOR_SHARDED_MODEL_H_

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "common/compiler/passes/stages.h"
#include "worker/rank/executor/interpreter.h"
#include "worker/rank/parameters/dense_shard.h"

namespace gradmesh::rank {

// A graph as it runs for one purpose, with its blocks and its kernels.
struct Executable {
  const v1::Graph& graph() const { return program.graph(); }

  v1::Program program;
  Schedule schedule;
  std::optional<Interpreter> interpreter;
};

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

  // The objectives of this graph name the values that the pass has computed.
  const Executable& executable;
  Pass pass;
  Frame frame;
  // The pass has run these blocks. It has a record of each if a backward pass is to follow.
  std::span<const Block> blocks;
  std::vector<BlockRecord> records;
};

// Gradients of the objective, keyed by the graph's values.
using Gradients = std::map<int, at::Tensor>;
// Adds a term to a value's gradient, without writing to either tensor.
void AddGradient(Gradients& gradients, int value, const at::Tensor& term);

// Holds the values that a pass takes as given; see RequestedValues. A tensor is an autograd leaf.
using GivenValues = std::map<int, c10::IValue>;

// One rank's part of a model: its shards of the variables, and the forward and backward passes over
// the lowered Program. The graph is cut into blocks, each with its own autograd graph, so that
// between blocks the model can gather and free FSDP weights, recompute activations and start
// all-reduces. The functions of batch_passes.h run these passes on all micro-batches of a batch.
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
  const RankContext& context() const { return context_; }

  // Returns the graph with its collectives and in the job's precision, before any fusion.
  const v1::Graph& graph() const { return counting_.graph(); }

  // These three compute the values of TrainingResults, DivisorResults and EvaluationResults.
  const Executable& training() const { return training_; }
  const Executable& counting() const { return counting_; }
  const Executable& evaluation() const { return evaluation_; }

  // Runs blocks of one of those forward. With `has_backward`, it records what Backward
  // needs. The batch must outlive the tape.
  absl::StatusOr<Tape> Run(const Executable& executable, std::span<const Block> blocks, Pass pass,
                           bool has_backward, const GivenValues& given);
  // If the model mixes rows, this micro-batch must be the only one of its batch.
  absl::StatusOr<Tape> Evaluate(const Batch& batch) {
    return Run(evaluation_, evaluation_.schedule.blocks, {batch}, /*has_backward=*/false, {});
  }
  // Adds the graph's own updates of buffers to those of a pass that has computed TrainingResults.
  void AddBufferUpdates(Tape& tape) const;

  // Adds one pass's gradients to those in the shards. `gradients` seeds the pass at its results,
  // and receives the gradients of its given values. With `ends_step`, it also sums the
  // data-parallel (DDP) gradients over all ranks, bucket by bucket, while earlier blocks still run.
  // parameters/shard.h says where the other gradients are summed.
  absl::Status Backward(Tape tape, Gradients& gradients, bool ends_step);
  // Sums the DDP gradients of a step in which no backward pass had `ends_step`.
  absl::Status ReduceAllGradients();

 private:
  ShardedModel(const v1::Program& program, const v1::TrainSpec& train, const RankContext& context);

  absl::Status Prepare(Executable& executable, const RequestedValues& wanted);
  // Acquire and Release enclose the use of a block's variables. `next` is the block that runs next,
  // whose variables are prefetched or kept, or null.
  absl::Status Acquire(const Block& block, const Block* next);
  void Release(const Block& block, const Block* next);
  absl::StatusOr<Tape::BlockRecord> RunBlock(const Block& block, Tape& tape) const;
  absl::Status RunInstructions(std::span<const Instruction> rest, Tape& tape) const;
  absl::Status Recompute(const Block& block, const Tape& first, Tape::BlockRecord& record) const;
  void DetachOutputs(const Block& block, Frame& frame, Tape::BlockRecord& record) const;
  absl::Status BackwardBlock(const Block& block, const Block* next, Tape::BlockRecord record,
                             const Batch& batch, Gradients& gradients);
  absl::Status ReduceGradients(const Block& block, bool in_background);

  const RankContext& context_;
  // The shards refer to the variables of this one's Program.
  Executable counting_;
  Executable training_;
  Executable evaluation_;
  Shards shards_;
  // These two are indexed by the values of any graph, and are null where a value is no such
  // variable.
  std::vector<DenseShard*> dense_;
  std::vector<Shard*> by_value_;
  // Under tensor parallelism, these variables get gradients from other ranks' rows too.
  std::set<const Shard*> uses_group_rows_;
  // Global nodes see this batch, which has all rows of the latest pass's step, and no feeds.
  Batch global_batch_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EXECUTOR_SHARDED_MODEL_H_
