#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_CONDITIONS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_CONDITIONS_H_

#include "absl/status/status.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Checks the shape guards of an exported Program. Returns INVALID_ARGUMENT unless they hold for
// every batch that the job can form: with any number of rows up to the batch size, and any length
// from a feature's shortest row to its longest. If there are too many combinations to try, only the
// sizes at both ends of each range are tried.
//
// A condition on an input that the job does not feed, such as a label in a prediction, is skipped.
absl::Status CheckConditions(const v1::JobSpec& spec, const v1::Program& program,
                             const v1::DataSummary& data);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_CONDITIONS_H_
