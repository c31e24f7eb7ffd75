#ifndef GRADMESH_CLIENT_CLI_JOB_MODEL_CHANGES_H_
#define GRADMESH_CLIENT_CLI_JOB_MODEL_CHANGES_H_

#include <string>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/model.pb.h"

// Handles --set for `predict` and `eval`, whose job is derived from that of a trained model.
namespace gradmesh::cli {

// Returns INVALID_ARGUMENT if `changed` differs from `original` in a setting that inference
// ignores. Both jobs must be given without their defaults resolved.
absl::Status CheckChangesTakeEffect(const v1::JobSpec& original, const v1::JobSpec& changed);

// A trained Program has its losses built in. This rebuilds the model's Program with the losses of
// the resolved `job`, writes it into the folder `scratch`, and points `job` at it.
absl::Status RebuildLosses(const v1::ModelManifest& model, const std::string& scratch,
                           v1::JobSpec& job);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_JOB_MODEL_CHANGES_H_
