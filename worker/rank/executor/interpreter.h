#ifndef GRADMESH_WORKER_RANK_EXECUTOR_INTERPRETER_H_
#define GRADMESH_WORKER_RANK_EXECUTOR_INTERPRETER_H_

#include <span>
#include <vector>

#include "common/compiler/passes/lowering.h"
#include "worker/rank/ops/bound_arguments.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {

// Runs the nodes of a graph on LibTorch, under whatever autograd mode the caller has set. Each node
// is bound to its kernel and its constant arguments once, when the interpreter is created.
class Interpreter {
 public:
  // `shards` has an entry for each value: the variable that it stands for, or null. The Program and
  // the context must outlive the interpreter.
  static absl::StatusOr<Interpreter> Create(const v1::Program& program, const RankContext& context,
                                            const std::vector<Shard*>& shards);

  // Reads the instructions' inputs from `frame`, and stores their results there. An error names the
  // layer and the operator.
  absl::Status Run(std::span<const Instruction> instructions, Pass& pass, Frame& frame) const;

 private:
  struct BoundNode {
    const v1::Node* node;
    BoundArguments arguments;
    Operator kernel;
    // These inputs may lie on a side of a branch. If one is None, the node is skipped.
    std::vector<int> gated_inputs;
    // These nodes run instead if the kernel of a fused node gives no results.
    std::vector<BoundNode> body;
    double flops_per_element = 0;
  };

  Interpreter() = default;

  static absl::StatusOr<BoundNode> Bind(const Binding& binding);
  static absl::Status RunNode(const BoundNode& bound, Pass& pass, Frame& frame,
                              torch::jit::Stack& stack);
  static absl::Status RunBody(const BoundNode& fused, Pass& pass, Frame& frame,
                              torch::jit::Stack& stack);

  std::vector<BoundNode> nodes_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EXECUTOR_INTERPRETER_H_
