#ifndef GRADMESH_WORKER_RANK_TRAIN_UPDATE_SETTINGS_H_
#define GRADMESH_WORKER_RANK_TRAIN_UPDATE_SETTINGS_H_

#include <cstdint>

#include "gradmesh/v1/job.pb.h"
#include "worker/kernels/update.h"

namespace gradmesh::rank {

// What the kernels are told at one step, counted from 1, for the result of OptimizerOf.
kernels::UpdateStep SettingsAt(const v1::OptimizerSpec& optimizer, int64_t step, double rate);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_UPDATE_SETTINGS_H_
