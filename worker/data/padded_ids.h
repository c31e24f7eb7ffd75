// Detects token ids that were padded before they reached gradmesh.

#ifndef GRADMESH_WORKER_DATA_PADDED_IDS_H_
#define GRADMESH_WORKER_DATA_PADDED_IDS_H_

#include "absl/status/status.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/data/prepared_folder.h"

namespace gradmesh::data {

// Refuses a `mask` feature that would be all ones because its ids seem to come padded: all rows are
// equally long, and the pad value stands only at their ends. That value might also be a real token,
// so the job must state `by_value`.
absl::Status CheckMasksOfPaddedIds(PreparedFolder& folder, const v1::DataSpec& spec,
                                   const v1::DataSummary& data);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PADDED_IDS_H_
