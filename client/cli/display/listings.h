#ifndef GRADMESH_CLIENT_CLI_DISPLAY_LISTINGS_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_LISTINGS_H_

#include <string>
#include <vector>

#include "gradmesh/v1/coordinator.pb.h"

// Formats the coordinator's answers as tables for people. Every result ends with a newline, and has
// its control characters escaped, since names and labels come from other users.
namespace gradmesh::cli {

// Aligns the cells in columns.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

// Returns the output of `gradmesh status`.
std::string FormatJob(const v1::Job& job);
// Returns the output of `gradmesh check`: the layers, variables and costs of a planned job.
std::string FormatSummary(const v1::Job& job);
std::string FormatJobs(const v1::ListJobsResponse& list);
std::string FormatWorkers(const v1::ListWorkersResponse& list);
std::string FormatAccounts(const v1::ListAccountsResponse& list);
// `are_verified` says that the checksums were checked, and not only the files' sizes.
std::string FormatCheckpoints(const v1::CheckpointList& list, bool are_verified);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_LISTINGS_H_
