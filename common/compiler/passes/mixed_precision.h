#ifndef GRADMESH_COMMON_COMPILER_PASSES_MIXED_PRECISION_H_
#define GRADMESH_COMMON_COMPILER_PASSES_MIXED_PRECISION_H_

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Returns the type in which the job's matrix products run.
inline v1::DataType ComputeType(const v1::TrainSpec& train) {
  if (train.precision() == "mixed_bfloat16") return v1::BFLOAT16;
  return train.precision() == "mixed_float16" ? v1::FLOAT16 : v1::FLOAT32;
}

// Does ahead of time what torch.autocast does while a model runs. Each float32 value gets the
// 16-bit `type` if the PrecisionRule of its operator allows that, and casts are inserted where
// needed. Master weights and losses stay float32, but the value that stands for a variable gets
// `type` if all its users want that. Values keep their positions. A node with `keeps_precision`
// computes in float32 and returns float32.
v1::Program InPrecision(v1::Program program, v1::DataType type);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_MIXED_PRECISION_H_
