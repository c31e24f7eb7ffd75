#ifndef GRADMESH_CLIENT_CLI_RPC_TRANSFERS_H_
#define GRADMESH_CLIENT_CLI_RPC_TRANSFERS_H_

#include <string>

#include "client/cli/rpc/client.h"

// Uploads a job's files to a cluster and downloads its model, through the coordinator's API.
namespace gradmesh::cli {

// Uploads the files of `request`'s job that the cluster cannot read, or with `all` every one that
// this host has, and records their digests in `request`. Those files include the images and sounds
// that an uploaded table names. Content that the cluster already holds is not sent again.
absl::Status UploadFiles(const Client& client, bool all, v1::SubmitJobRequest& request);

// Downloads a succeeded job's model and metrics into `directory`, which must be new or empty, and
// verifies the weights. On a disk the files appear all at once, and in an object store the weights
// or their index appear last. After an error nothing is left.
absl::Status DownloadModel(const Client& client, const v1::Job& job, const std::string& directory);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_RPC_TRANSFERS_H_
