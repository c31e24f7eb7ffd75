#ifndef GRADMESH_COMMON_COMPILER_PASSES_TENSOR_PARALLEL_H_
#define GRADMESH_COMMON_COMPILER_PASSES_TENSOR_PARALLEL_H_

#include <set>

#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

struct Distributed {
  // The same variables, with a graph that moves activations around the tensor-parallel ones. Values
  // keep their positions, and each node knows its origin.
  v1::Program program;
  // The variables that the Plan calls tensor parallel, but that are not used only in one of these
  // patterns, with any elementwise operators and reshaping in between:
  //  - a kernel split by columns, then one split by rows;
  //  - a kernel split by columns, then a cross-entropy of its logits;
  //  - query, key and value split by heads, attention, then an output split by heads.
  // The graph is of no use unless this is empty.
  std::set<int> misfits;
};

Distributed Distribute(const v1::Program& program, const v1::Plan& plan);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_TENSOR_PARALLEL_H_
