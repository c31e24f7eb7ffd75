#ifndef GRADMESH_COORDINATOR_API_LISTINGS_H_
#define GRADMESH_COORDINATOR_API_LISTINGS_H_

#include <vector>

#include "coordinator/state_machine.h"

// These functions build one page of each of the API's lists. They return INVALID_ARGUMENT for a bad
// page size or token.
namespace gradmesh::coordinator {

absl::StatusOr<v1::ListJobsResponse> PageOfJobs(const StateMachine& state,
                                                const v1::Account& caller,
                                                const v1::ListJobsRequest& request);
absl::StatusOr<v1::ListWorkersResponse> PageOfWorkers(const StateMachine& state,
                                                      const v1::ListWorkersRequest& request);
// `all` must be sorted by name.
absl::StatusOr<v1::ListAccountsResponse> PageOfAccounts(const std::vector<v1::Account>& all,
                                                        const v1::ListAccountsRequest& request);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_API_LISTINGS_H_
