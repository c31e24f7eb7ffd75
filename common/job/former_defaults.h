// Keeps the meaning of stored jobs where a default has changed. Each such field declares its former
// value as `in_version_1`.

#ifndef GRADMESH_COMMON_JOB_FORMER_DEFAULTS_H_
#define GRADMESH_COMMON_JOB_FORMER_DEFAULTS_H_

#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Writes the former defaults into a job that was read from a stored format of this version.
void UpgradeStoredJob(int format_version, v1::JobSpec& job);

// Gives a resuming job the former defaults that its checkpoint has, unless it states those fields.
// An unchanged job file thus resumes with the meaning that it started with.
void KeepFormerDefaults(const v1::JobSpec& saved, v1::JobSpec& job);

// Returns the job with `checkpoint.every_seconds` at 300 if it names no interval. Release 0.1.0
// stored jobs in that form, so it is the form in which a job is compared with a stored one. A
// stored job keeps those 300 seconds, since they cannot be told from a value that it has stated.
v1::JobSpec WithFormerInterval(v1::JobSpec job);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_FORMER_DEFAULTS_H_
