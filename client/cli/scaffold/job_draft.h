#ifndef GRADMESH_CLIENT_CLI_SCAFFOLD_JOB_DRAFT_H_
#define GRADMESH_CLIENT_CLI_SCAFFOLD_JOB_DRAFT_H_

#include <string>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::cli {

// The text of a job that predicts the survey's first column from the others. `data` has the paths
// as they are to be written, and no features. `task` is "classify", "regress" or empty. The model
// follows from the survey of `training`; that of `all_files` only tells what reading them takes.
absl::StatusOr<std::string> DraftJob(const std::string& name, v1::DataSpec data,
                                     const v1::DataSurvey& training,
                                     const v1::DataSurvey& all_files, const std::string& task);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_SCAFFOLD_JOB_DRAFT_H_
