#ifndef GRADMESH_COMMON_CHECKPOINT_RESUMABLE_H_
#define GRADMESH_COMMON_CHECKPOINT_RESUMABLE_H_

#include "absl/status/status.h"
#include "gradmesh/v1/checkpoint.pb.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::checkpoint {

// INVALID_ARGUMENT, with the difference, unless the job continues the one that was saved. It may
// have another length, learning rate, schedule, batch size, layout, evaluation and resources.
absl::Status CheckResumable(const v1::CheckpointManifest& saved, const v1::JobRecord& record);

// Whether the scores of these two jobs can be compared.
bool MonitorTheSame(const v1::JobSpec& a, const v1::JobSpec& b);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_RESUMABLE_H_
