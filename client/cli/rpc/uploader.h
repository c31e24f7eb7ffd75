// Sends files to the coordinator, by themselves or in packs.

#ifndef GRADMESH_CLIENT_CLI_RPC_UPLOADER_H_
#define GRADMESH_CLIENT_CLI_RPC_UPLOADER_H_

#include <string>
#include <vector>

#include "client/cli/rpc/client.h"

namespace gradmesh::cli {

// Both functions send only what the cluster lacks, and record each upload in `request`.
absl::Status UploadFile(const Client& client, const std::string& path,
                        v1::SubmitJobRequest& request);
// Sends small files in packs (common/job/upload_pack.h), and the others by themselves.
absl::Status UploadInPacks(const Client& client, std::vector<std::string> paths,
                           v1::SubmitJobRequest& request);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_RPC_UPLOADER_H_
