// Explains a lack of memory that comes from the length of a row, and not from the size of a batch.

#ifndef GRADMESH_COMMON_JOB_LONG_ROWS_H_
#define GRADMESH_COMMON_JOB_LONG_ROWS_H_

#include <cstdint>
#include <string>

#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Returns a sentence to append to a message, which names the feature with the longest row and says
// how to shorten it. The result is empty if no feature's rows vary in length. It is also empty if
// fewer rows could run at once, unless the longest row is far longer than the others.
std::string LongRowAdvice(const v1::JobSpec& spec, const v1::DataSummary& data,
                          int64_t rows_at_once);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_LONG_ROWS_H_
