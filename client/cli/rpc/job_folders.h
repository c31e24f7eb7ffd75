#ifndef GRADMESH_CLIENT_CLI_RPC_JOB_FOLDERS_H_
#define GRADMESH_CLIENT_CLI_RPC_JOB_FOLDERS_H_

#include <memory>
#include <string>

#include "client/cli/rpc/client.h"
#include "common/storage/file_system.h"

namespace gradmesh::cli {

// Returns a file system in which the checkpoints of the job in `job_directory`, and of the jobs
// beside it, can be read. If that folder is in a bucket, is not mounted here or is closed to this
// Unix user, the coordinator reads them for the client's account. All other paths are
// AnyFileSystem's.
std::unique_ptr<FileSystem> WithJobFolders(Client client, const std::string& job_directory);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_RPC_JOB_FOLDERS_H_
