// Removes private details from what is written into a model's or a job's folder, because people
// publish those folders. A redacted message has no cell of the data, and only the file name of each
// path.

#ifndef GRADMESH_COMMON_CHECKPOINT_REDACTION_H_
#define GRADMESH_COMMON_CHECKPOINT_REDACTION_H_

#include <string>
#include <string_view>

#include "gradmesh/v1/coordinator.pb.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/model.pb.h"

namespace gradmesh::checkpoint {

v1::JobSpec Redacted(v1::JobSpec spec);
v1::DataSummary Redacted(v1::DataSummary data);
v1::ModelManifest Redacted(v1::ModelManifest manifest);
v1::Job Redacted(v1::Job job);

// Redacts the text of a model.json, which version 1 wrote with cells and paths. Text that needs no
// change, or cannot be parsed, is returned as it is.
std::string RedactedModelManifest(std::string text);

// Redacts one line of the job's history.
std::string RedactedEvent(const v1::Job& job, std::string_view text);

// Puts "/" before the file names of a redacted job, because ResolveJob takes only absolute paths.
v1::JobSpec WithRootedPaths(v1::JobSpec spec);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_REDACTION_H_
