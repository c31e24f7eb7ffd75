#ifndef GRADMESH_WORKER_RANK_OPS_OPERATOR_H_
#define GRADMESH_WORKER_RANK_OPS_OPERATOR_H_

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "ATen/core/stack.h"
#include "absl/status/status.h"
#include "common/compiler/ops/registry.h"
#include "gradmesh/v1/program.pb.h"
#include "worker/rank/feed/batch.h"
#include "worker/rank/parameters/embedding_table.h"
#include "worker/rank/rank_context.h"

// Declares what an operator's kernel may see. A Binding describes its node once, before the first
// step, and a Pass describes each run of the graph.
namespace gradmesh::rank {

// Holds the rows that a block has read from an embedding table. Tables live outside autograd, so
// the rows are an autograd leaf, whose gradient the executor hands back to the table.
struct TableLeaf {
  EmbeddingTable* table;
  EmbeddingTable::Lookup lookup;
  at::Tensor leaf;
  int64_t frozen_row;
};

// Describes a change to a buffer, such as a batch norm's moving mean. The change is made only once
// the step has succeeded.
struct StateUpdate {
  const Shard* shard;
  // This tensor has the new values of the whole variable, not only of the shard.
  at::Tensor newest;
  // This share of the old values stays.
  double momentum = 0;
};

// Returns the gradient of a step's objective with respect to the losses of one of its terms, in one
// micro-batch. It takes the losses' shape, and their sample weights or an undefined tensor.
using LossSeeder =
    std::function<at::Tensor(const Batch&, int64_t objective, at::IntArrayRef, const at::Tensor&)>;

// Holds what differs from one run of the graph to the next, and collects the run's side effects.
struct Pass {
  // A kernel that computes losses may use this to compute its gradients at once.
  at::Tensor LossGradient(int64_t objective, at::IntArrayRef shape,
                          const at::Tensor& sample_weight) const {
    return (*seeder)(batch, objective, shape, sample_weight);
  }

  const Batch& batch;
  bool training = false;
  // In training, the key follows from the job's seed and the step; see also Batch::evaluation_key.
  uint64_t random_key = 0;
  // This is set if a backward pass may follow.
  const LossSeeder* seeder = nullptr;
  std::vector<TableLeaf> table_leaves;
  std::vector<StateUpdate> updates;
  // This counts the arithmetic of the nodes so far; see FlopsPerElement.
  double flops = 0;
};

// Describes the node that a kernel is made for. The Binding itself is temporary, but a kernel may
// keep references to its graph and its context. Arguments have the names of the registry.
struct Binding {
  const v1::Node& node() const { return bound_node; }
  // Returns the binding of a node of this one's body.
  Binding For(const v1::Node& inner) const { return {graph, inner, context, shards}; }
  // These two are for an argument that is a tensor.
  int value_id(std::string_view name) const { return ops::ArgumentOf(node(), name).value(); }
  const v1::Value& value(std::string_view name) const { return graph.values(value_id(name)); }
  // Returns null unless the tensor argument is a variable.
  Shard* shard(std::string_view name) const { return shards[value_id(name)]; }

  // Returns this rank's range of the dimension along which tensor parallelism shards a value.
  Range PartOf(const v1::Value& value) const {
    const comm::Communicator& group = context.group(MeshAxis::kModel);
    return EvenShare(value.shape(value.split_dimension()).size(), group.size(), group.rank());
  }

  const v1::Graph& graph;
  const v1::Node& bound_node;
  const RankContext& context;
  // Each value maps to the variable that it stands for, or to null.
  const std::vector<Shard*>& shards;
};

// An Operator is a kernel in boxed form: it replaces the node's arguments on the stack by its
// results. It may also throw, as LibTorch does.
using Operator = std::function<absl::Status(Pass&, torch::jit::Stack&)>;

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_OPERATOR_H_
