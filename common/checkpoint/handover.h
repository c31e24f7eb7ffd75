// A handover is a file in an attempt's folder, in which a worker leaves the metrics and the reports
// of checkpoint shards that the coordinator has not acknowledged. With it, a checkpoint can be
// committed after its workers have exited.

#ifndef GRADMESH_COMMON_CHECKPOINT_HANDOVER_H_
#define GRADMESH_COMMON_CHECKPOINT_HANDOVER_H_

#include <string>
#include <vector>

#include "common/storage/file_system.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::checkpoint {

// Writes the handover of the worker whose lowest rank is `first_rank`, in place of an earlier one.
absl::Status WriteHandover(FileSystem& files, const std::string& attempt_directory, int first_rank,
                           const v1::AttemptReport& report);

// Returns the handovers of all workers of an attempt, except for those that are damaged.
absl::StatusOr<std::vector<v1::AttemptReport>> ReadHandovers(FileSystem& files,
                                                             const std::string& attempt_directory);

bool IsHandoverName(std::string_view name);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_HANDOVER_H_
