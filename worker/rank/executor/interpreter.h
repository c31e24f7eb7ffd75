#ifndef GRADMESH_WORKER_RANK_EXECUTOR_INTERPRETER_H_
#define GRADMESH_WORKER_RANK_EXECUTOR_INTERPRETER_H_

#include <span>
#include <vector>

#include "common/compiler/passes/lowering.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {

// The values of a graph during one pass, by position.
using Frame = std::vector<c10::IValue>;

// Runs the nodes of a graph on LibTorch, under whatever autograd mode the caller has set.
class Interpreter {
 public:
  // `shards` has an entry for each value: the variable that it stands for, or null.
  static absl::StatusOr<Interpreter> Create(const v1::Graph& graph, const RankContext& context,
                                            const std::vector<Shard*>& shards);

  // Errors name the layer and the operator.
  absl::Status Run(std::span<const Instruction> instructions, Pass& pass, Frame& frame) const;

 private:
  Interpreter(const v1::Graph& graph, at::Device device) : graph_(&graph), device_(device) {}

  c10::IValue Evaluate(const v1::Argument& argument, const Frame& frame) const;
  absl::Status RunNode(int index, Pass& pass, Frame& frame, torch::jit::Stack& stack) const;

  const v1::Graph* graph_;
  at::Device device_;
  std::vector<Operator> operators_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EXECUTOR_INTERPRETER_H_
