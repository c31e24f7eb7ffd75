#ifndef GRADMESH_WORKER_RANK_OPS_ROW_TRANSLATOR_H_
#define GRADMESH_WORKER_RANK_OPS_ROW_TRANSLATOR_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "gradmesh/v1/program.pb.h"
#include "worker/kernels/cpu/row_program.h"
#include "worker/rank/ops/bound_arguments.h"

namespace gradmesh::rank {

// The row program of a `lowered.fused_rows` node, with what a call must know to run it.
struct RowTranslation {
  // The program takes these values of the graph, in this order.
  std::vector<int> inputs;
  kernels::RowProgram program;
  // Each Draw of a call belongs to one of these dropout nodes of the body.
  std::vector<const v1::Node*> dropouts;
  // Each of these inputs holds labels, for so many classes.
  std::map<int, int64_t> labels;
};

// Returns the values that a node's body uses as indices. They become a part of its row program.
std::vector<int> IndexInputsOf(const v1::Graph& graph, const v1::Node& fused);

// Translates the body of a node. `indices` has the tensors of IndexInputsOf. Returns nothing if the
// body does not work on each item by itself, or fails. Dropout is left out unless `in_training`.
std::optional<RowTranslation> TranslateRows(const v1::Graph& graph, const v1::Node& fused,
                                            const std::map<int, at::Tensor>& indices,
                                            bool in_training);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_ROW_TRANSLATOR_H_
