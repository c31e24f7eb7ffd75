#ifndef GRADMESH_COMMON_JOB_LENGTH_H_
#define GRADMESH_COMMON_JOB_LENGTH_H_

#include <cstdint>

#include "common/mesh/box.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

inline int64_t StepsPerEpoch(const v1::JobSpec& spec, const v1::DataSummary& data) {
  return CeilDiv(data.train_rows(), spec.train().batch_size());
}

inline int64_t TotalSteps(const v1::JobSpec& spec, const v1::DataSummary& data) {
  if (spec.train().has_steps()) return spec.train().steps();
  int64_t steps = 0;
  const bool overflow =
      __builtin_mul_overflow(spec.train().epochs(), StepsPerEpoch(spec, data), &steps);
  return overflow ? INT64_MAX : steps;
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_LENGTH_H_
