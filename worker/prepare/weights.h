// Inspects a job's initial weights for the prepare task. The ranks load the values later.

#ifndef GRADMESH_WORKER_PREPARE_WEIGHTS_H_
#define GRADMESH_WORKER_PREPARE_WEIGHTS_H_

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/prepare/weight_scan.h"

namespace gradmesh::prepare {

// Adds the tensors of `model.weights` to `prepared`, which already has the job's verified Program,
// if there is one, and scans their values.
absl::StatusOr<ScannedWeights> ListWeights(FileSystem& files, const v1::JobSpec& spec,
                                           v1::Prepared& prepared);

// Finds the weights that ranks will remap to a new vocabulary (see worker/data/rekeying.h), and
// gives them in `prepared` the shapes that they will then have. A model that cannot be built is
// left for the coordinator to refuse. With `loads_weights`, their values must be finite.
absl::Status FitWeights(FileSystem& files, v1::JobSpec spec, const ScannedWeights& weights,
                        bool loads_weights, v1::Prepared& prepared);

}  // namespace gradmesh::prepare

#endif  // GRADMESH_WORKER_PREPARE_WEIGHTS_H_
