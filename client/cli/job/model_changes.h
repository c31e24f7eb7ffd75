#ifndef GRADMESH_CLIENT_CLI_JOB_MODEL_CHANGES_H_
#define GRADMESH_CLIENT_CLI_JOB_MODEL_CHANGES_H_

#include <string>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/model.pb.h"

// What --set does to the job that applies a trained model.
namespace gradmesh::cli {

// INVALID_ARGUMENT if `changed` differs from `original` in a setting that would have no effect.
// Neither has its defaults resolved.
absl::Status CheckChangesTakeEffect(const v1::JobSpec& original, const v1::JobSpec& changed);

// A trained Program has its losses built in. This builds the model's Program again with those of
// the resolved `job`, writes it into `scratch`, and makes it the job's.
absl::Status RebuildLosses(const v1::ModelManifest& model, const std::string& scratch,
                           v1::JobSpec& job);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_JOB_MODEL_CHANGES_H_
