#ifndef GRADMESH_CLIENT_CLI_SCAFFOLD_JOB_DRAFT_H_
#define GRADMESH_CLIENT_CLI_SCAFFOLD_JOB_DRAFT_H_

#include <string>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::cli {

// Returns the commented YAML of a job that predicts the survey's first column from the others, or
// INVALID_ARGUMENT if nothing can be learnt from the data.
//
// `data` has the paths as the job file should show them, and no features. `task` is "classify",
// "regress", or empty for a guess. Only the survey of the `training` files shapes the model; that
// of `all_files`, which includes the evaluation files, sets options for reading, such as
// max_bad_rows.
absl::StatusOr<std::string> DraftJob(const std::string& name, v1::DataSpec data,
                                     const v1::DataSurvey& training,
                                     const v1::DataSurvey& all_files, const std::string& task);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_SCAFFOLD_JOB_DRAFT_H_
