#ifndef GRADMESH_COMMON_COMPILER_COST_FLOPS_H_
#define GRADMESH_COMMON_COMPILER_COST_FLOPS_H_

#include <vector>

#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Returns, for each node, the floating-point operations of its matrix products for each element of
// its first result. They are those of a training step, so of the backward pass too. As is usual,
// they leave out the scores of attention and whatever is computed twice. The Program must be the
// result of Compile, for so many ranks along the `model` axis.
std::vector<double> FlopsPerElement(const v1::Program& program, int model_ranks);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_COST_FLOPS_H_
