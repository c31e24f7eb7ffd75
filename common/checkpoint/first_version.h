#ifndef GRADMESH_COMMON_CHECKPOINT_FIRST_VERSION_H_
#define GRADMESH_COMMON_CHECKPOINT_FIRST_VERSION_H_

#include "gradmesh/v1/checkpoint.pb.h"

namespace gradmesh::checkpoint {

// A checkpoint of version 1 may describe the same rows otherwise than a job does now: it need not
// state their encoding, and its staged rows were JSON Lines. Returns the manifest with the
// description of the job that has this `spec` and `data`, as far as they can be the same rows.
v1::CheckpointManifest WithDataAsReadNow(v1::CheckpointManifest saved, const v1::DataSpec& spec,
                                         const v1::DataSummary& data);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_FIRST_VERSION_H_
