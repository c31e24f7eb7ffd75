#ifndef GRADMESH_COORDINATOR_PERSISTENCE_HANDED_OVER_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_HANDED_OVER_H_

#include "coordinator/persistence/job_folder.h"

namespace gradmesh::coordinator {

// Stores the metrics and commits the checkpoints that the workers of the job's last attempt have
// left in handovers (common/checkpoint/handover.h). A checkpoint that lacks a shard, a file or
// earlier metrics is passed over. The call can be repeated after an error or a crash.
absl::Status CommitHandedOver(FileSystem& files, JobFolder& folder, const v1::JobRecord& record);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_HANDED_OVER_H_
