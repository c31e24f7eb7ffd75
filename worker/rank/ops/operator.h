#ifndef GRADMESH_WORKER_RANK_OPS_OPERATOR_H_
#define GRADMESH_WORKER_RANK_OPS_OPERATOR_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "ATen/core/stack.h"
#include "absl/status/statusor.h"
#include "gradmesh/v1/program.pb.h"
#include "worker/rank/feed/batch.h"
#include "worker/rank/parameters/embedding_table.h"
#include "worker/rank/rank_context.h"

namespace gradmesh::rank {

// Rows that a block has read from a table. They are an autograd leaf.
struct TableLeaf {
  EmbeddingTable* table;
  EmbeddingTable::Lookup lookup;
  at::Tensor leaf;
  int64_t frozen_row;
};

// A change to a variable that is not trained, to be made when the step has succeeded.
struct StateUpdate {
  const Shard* shard;
  // Of the whole variable.
  at::Tensor newest;
  // The share of the old values that stays.
  double momentum = 0;
};

// What differs from one run of the graph to the next.
struct Pass {
  const Batch& batch;
  bool training = false;
  // Follows from the seed and the step.
  uint64_t random_key = 0;
  std::vector<TableLeaf> table_leaves;
  std::vector<StateUpdate> updates;
};

// What stays the same: one node, and all that it may refer to.
struct Binding {
  const v1::Node& node() const { return graph.nodes(node_index); }
  const v1::Value& argument(int i) const { return graph.values(node().arguments(i).value()); }

  // Null unless argument `i` is a variable.
  Shard* shard(int i) const {
    return node().arguments(i).has_value() ? shards[node().arguments(i).value()] : nullptr;
  }
  // This rank's part of the split dimension of a value.
  Range PartOf(const v1::Value& value) const;

  const v1::Graph& graph;
  int node_index;
  const RankContext& context;
  // For each value, the variable that it stands for, or null.
  const std::vector<Shard*>& shards;
};

// Replaces the node's arguments on the stack by its results. It may also throw, as LibTorch does.
using Operator = std::function<absl::Status(Pass&, torch::jit::Stack&)>;

// INVALID_ARGUMENT if there is no such operator, or it takes other arguments.
absl::StatusOr<Operator> BindAten(const v1::Node& node);

// Runs `inner` on float32 copies of its 16-bit arguments, and gives its results these types. What
// is kept for the backward pass is the arguments, not their copies.
Operator Widened(Operator inner, std::vector<at::ScalarType> result_types);

// Our operators. The interpreter has counted their arguments.
Operator BindLookup(const Binding& binding);
Operator BindSparseMatmul(const Binding& binding);
Operator BindLinear(const Binding& binding);
Operator BindDropout(const Binding& binding);
Operator BindAttention(const Binding& binding);
Operator BindMse(const Binding& binding);
Operator BindBinaryCrossentropy(const Binding& binding);
Operator BindSparseCrossentropy(const Binding& binding);
Operator BindToHeads(const Binding& binding);
Operator BindFromHeads(const Binding& binding);
Operator BindRecurrent(const Binding& binding);
Operator BindConvolution(const Binding& binding);
Operator BindPool(const Binding& binding);
Operator BindBatchNorm(const Binding& binding);
Operator BindConstant(const Binding& binding);
Operator BindRealPositions(const Binding& binding);
Operator BindCheckRange(const Binding& binding);
Operator BindMae(const Binding& binding);
Operator BindHuber(const Binding& binding);
Operator BindCrossentropy(const Binding& binding);
Operator BindGatherRows(const Binding& binding);
Operator BindScatterRows(const Binding& binding);
Operator BindTakePart(const Binding& binding);
Operator BindPadPart(const Binding& binding);

inline absl::Status Return(torch::jit::Stack& stack, c10::IValue result) {
  stack.clear();
  stack.push_back(std::move(result));
  return absl::OkStatus();
}

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_OPERATOR_H_
