#ifndef GRADMESH_COMMON_CHECKPOINT_REDACTION_H_
#define GRADMESH_COMMON_CHECKPOINT_REDACTION_H_

#include <string>
#include <string_view>

#include "gradmesh/v1/coordinator.pb.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/model.pb.h"

// People publish the folder of a model or of a whole run. These give what may be written there:
// no cell of the data, and of each path only the file's name.
namespace gradmesh::checkpoint {

v1::JobSpec Redacted(v1::JobSpec spec);
v1::DataSummary Redacted(v1::DataSummary data);
v1::ModelManifest Redacted(v1::ModelManifest manifest);
v1::Job Redacted(v1::Job job);

// The text of a model.json, which version 1 wrote with cells and paths. A text that has none, or
// cannot be parsed, stays as it is.
std::string RedactedModelManifest(std::string text);

// A line of the job's history.
std::string RedactedEvent(const v1::Job& job, std::string_view text);

// ResolveJob takes only absolute paths, so this puts the names of a redacted job at the root.
v1::JobSpec WithRootedPaths(v1::JobSpec spec);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_REDACTION_H_
