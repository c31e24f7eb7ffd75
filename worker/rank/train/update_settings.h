#ifndef GRADMESH_WORKER_RANK_TRAIN_UPDATE_SETTINGS_H_
#define GRADMESH_WORKER_RANK_TRAIN_UPDATE_SETTINGS_H_

#include <cstdint>

#include "gradmesh/v1/job.pb.h"
#include "worker/kernels/update.h"

namespace gradmesh::rank {

// Returns the kernels' settings for one step, counted from 1, at the learning rate `rate`.
// `optimizer` is one parameter group's, as OptimizerOf returns it.
kernels::UpdateStep SettingsAt(const v1::OptimizerSpec& optimizer, int64_t step, double rate);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_UPDATE_SETTINGS_H_
