// Turns a job as the user wrote it into a complete, validated one.

#ifndef GRADMESH_COMMON_JOB_RESOLVE_H_
#define GRADMESH_COMMON_JOB_RESOLVE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/features.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

inline constexpr int kMostRanks = 4096;

// Fills in all defaults, and checks all that can be checked without the data. Errors are
// INVALID_ARGUMENT, marked with their field. Resolving a resolved job changes nothing. The rest of
// gradmesh takes only resolved jobs.
absl::StatusOr<v1::JobSpec> ResolveJob(v1::JobSpec spec);

// A file, folder or glob pattern that a job reads, and the field that names it.
struct NamedPath {
  bool names_rows() const {
    return field.starts_with("data.train") || field.starts_with("data.eval");
  }

  std::string field;
  std::string path;
};
std::vector<NamedPath> PathsOf(const v1::JobSpec& spec);

// Returns the prefix of the names of a loss's metrics: "OUTPUT_" if the job has several losses, and
// otherwise nothing.
std::string MetricPrefix(const v1::JobSpec& spec, const v1::LossSpec& loss);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_RESOLVE_H_
