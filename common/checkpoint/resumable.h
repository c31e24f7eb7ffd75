// Decides whether a job may resume from a checkpoint.

#ifndef GRADMESH_COMMON_CHECKPOINT_RESUMABLE_H_
#define GRADMESH_COMMON_CHECKPOINT_RESUMABLE_H_

#include "absl/status/status.h"
#include "gradmesh/v1/checkpoint.pb.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::checkpoint {

// Returns INVALID_ARGUMENT, naming the difference, unless the job continues the one that was saved.
// The two jobs may differ in length, learning rate, schedule, batch size, layout, evaluation and
// resources.
absl::Status CheckResumable(const v1::CheckpointManifest& saved, const v1::JobRecord& record);

// Returns whether two jobs monitor the same metric in the same direction, so that their scores can
// be compared.
bool MonitorTheSame(const v1::JobSpec& a, const v1::JobSpec& b);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_RESUMABLE_H_
