#ifndef GRADMESH_COMMON_OPTIMIZER_SLOTS_H_
#define GRADMESH_COMMON_OPTIMIZER_SLOTS_H_

#include <vector>

#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// The starting value of each slot that an optimizer keeps for every weight.
std::vector<float> InitialSlots(const v1::OptimizerSpec& optimizer);

// Whether a gradient of zero leaves a weight and its slots as they are. If so, an exact update of a
// table can pass over the rows that a batch does not touch.
bool RestsWithoutGradient(const v1::OptimizerSpec& optimizer);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_OPTIMIZER_SLOTS_H_
