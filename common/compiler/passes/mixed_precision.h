#ifndef GRADMESH_COMMON_COMPILER_PASSES_MIXED_PRECISION_H_
#define GRADMESH_COMMON_COMPILER_PASSES_MIXED_PRECISION_H_

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

inline v1::DataType ComputeType(const v1::TrainSpec& train) {
  if (train.precision() == "mixed_bfloat16") return v1::BFLOAT16;
  return train.precision() == "mixed_float16" ? v1::FLOAT16 : v1::FLOAT32;
}

// Gives `type` to the float32 values that the traits of their operators allow it for, with casts
// where they are needed. Variables stay float32, but the value that stands for one has `type` if
// all its users want that. Values keep their positions, and objectives stay float32. A node
// that `keeps_precision` computes in float32 and gives that.
v1::Program InPrecision(v1::Program program, v1::DataType type);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_MIXED_PRECISION_H_
