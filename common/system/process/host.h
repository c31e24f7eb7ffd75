// Facts about this host, and about the resources that this process may use. Sizes are in bytes.

#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_HOST_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_HOST_H_

#include <cstdint>
#include <string>

namespace gradmesh {

std::string HostName();
// Returns an id that differs between hosts, and between network namespaces, whatever their names.
std::string HostId();

// Returns the number of cores that this process may run on, or fewer if its cgroup has a quota.
int UsableCores();

// Returns the host's memory, or the limit of this process's cgroup if that is less.
int64_t UsableMemory();

// Returns the resident set size of this process.
int64_t ResidentMemory();

// Returns the space that this user may still fill in the folder's file system, or 0 on an error.
int64_t FreeBytes(const std::string& folder);

int64_t OpenFileLimit();
// Raises the limit as far as the system allows. The usual 1,024 files are too few for a connection
// to each worker.
void RaiseOpenFileLimit();

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_HOST_H_
