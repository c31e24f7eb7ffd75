// Adapts stored jobs to a storage that has been moved, or copied into a bucket.

#ifndef GRADMESH_COORDINATOR_PERSISTENCE_RELOCATION_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_RELOCATION_H_

#include <string_view>

#include "common/storage/file_system.h"
#include "coordinator/options.h"

namespace gradmesh::coordinator {

// Points the record's paths into `options.storage` if they lie in another storage, and returns
// whether they did. A job that has not ended gets the checkpoint that its workers have left, and
// then prepares its data again.
absl::StatusOr<bool> Relocate(FileSystem& files, const Options& options, v1::JobRecord& record);

// Drops the attempt and the prepared data of a job that has not ended. The job is queued, or paused
// if that was asked for, and later goes on from its newest checkpoint.
void PrepareAgain(v1::JobRecord& record, std::string_view reason);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_RELOCATION_H_
