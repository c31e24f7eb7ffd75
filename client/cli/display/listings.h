#ifndef GRADMESH_CLIENT_CLI_DISPLAY_LISTINGS_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_LISTINGS_H_

#include <string>
#include <vector>

#include "gradmesh/v1/coordinator.pb.h"

// What the coordinator says, as text for people.
namespace gradmesh::cli {

// Aligns the cells in columns, and makes them printable.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

std::string FormatJob(const v1::Job& job);
// The layers, the variables and the costs of a job that has been planned.
std::string FormatSummary(const v1::Job& job);
std::string FormatJobs(const v1::ListJobsResponse& list);
std::string FormatWorkers(const v1::ListWorkersResponse& list);
std::string FormatAccounts(const v1::ListAccountsResponse& list);
std::string FormatCheckpoints(const v1::CheckpointList& list, bool are_verified);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_LISTINGS_H_
