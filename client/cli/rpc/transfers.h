#ifndef GRADMESH_CLIENT_CLI_RPC_TRANSFERS_H_
#define GRADMESH_CLIENT_CLI_RPC_TRANSFERS_H_

#include <string>

#include "client/cli/rpc/client.h"

// Files on their way to a cluster, and back.
namespace gradmesh::cli {

// Sends those of the job's files that the cluster cannot read, or all, and names them in `request`.
absl::Status UploadFiles(const Client& client, bool all, v1::SubmitJobRequest& request);

// The folder appears with the job's model and metrics, or not at all.
absl::Status DownloadModel(const Client& client, const v1::Job& job, const std::string& directory);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_RPC_TRANSFERS_H_
