// Classifies the errors of a job, which decides whether it is retried, and converts them to and
// from the Failure message.

#ifndef GRADMESH_COMMON_JOB_FAILURE_H_
#define GRADMESH_COMMON_JOB_FAILURE_H_

#include "common/base/status.h"
#include "common/base/text.h"
#include "gradmesh/v1/metrics.pb.h"

namespace gradmesh {

// Returns whether the job itself is at fault, so that a retry cannot help. Throughout gradmesh,
// INVALID_ARGUMENT is bad input, OUT_OF_RANGE a number that is not finite, RESOURCE_EXHAUSTED a
// model too large for its memory, and INTERNAL an operator that fails.
inline bool IsJobsOwnFault(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) ||
         absl::IsResourceExhausted(status) || absl::IsInternal(status);
}

// Marks DATA_LOSS as damage to the checkpoint, so that an earlier one is tried.
inline absl::Status BlameCheckpoint(const absl::Status& status) {
  return absl::IsDataLoss(status) ? AtField("checkpoint", status) : status;
}

inline bool IsDamagedCheckpoint(const absl::Status& status) {
  return absl::IsDataLoss(status) && FieldOf(status) == "checkpoint";
}

// Marks DATA_LOSS as damage to the prepared data, so that it is prepared again.
inline absl::Status BlamePreparedData(const absl::Status& status) {
  return absl::IsDataLoss(status) ? AtField("data", status) : status;
}

inline bool IsDamagedPreparedData(const absl::Status& status) {
  return absl::IsDataLoss(status) && FieldOf(status) == "data";
}

inline v1::Failure ToFailure(const absl::Status& status) {
  v1::Failure failure;
  failure.set_message(Printable(status.message()));
  failure.set_bad_input(absl::IsInvalidArgument(status));
  failure.set_not_finite(absl::IsOutOfRange(status));
  failure.set_field(Printable(FieldOf(status)));
  return failure;
}

// Restores a status. Codes other than INVALID_ARGUMENT and OUT_OF_RANGE come back as ABORTED.
inline absl::Status FromFailure(const v1::Failure& failure) {
  const absl::StatusCode code = failure.bad_input()    ? absl::StatusCode::kInvalidArgument
                                : failure.not_finite() ? absl::StatusCode::kOutOfRange
                                                       : absl::StatusCode::kAborted;
  return AtField(failure.field(), {code, failure.message()});
}

// Returns "FIELD: MESSAGE", for callers that have no job file in which to find the field's line.
inline std::string Describe(const v1::Failure& failure) {
  return absl::StrCat(failure.field(), failure.field().empty() ? "" : ": ", failure.message());
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_FAILURE_H_
