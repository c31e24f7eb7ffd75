#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_HOST_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_HOST_H_

#include <cstdint>
#include <string>

namespace gradmesh {

std::string HostName();
// Differs between hosts, and between network namespaces, whatever their names.
std::string HostId();

// The cores that this process may run on, or fewer if its cgroup has a quota.
int UsableCores();

// The host's memory, or the limit of this process's cgroup if that is less.
int64_t UsableMemory();

// That of this process.
int64_t ResidentMemory();

// What this user may still write in the folder's file system; 0 if it cannot be looked at.
int64_t FreeBytes(const std::string& folder);

int64_t OpenFileLimit();
// As far as the system lets it. The usual 1,024 are too few for a connection to each worker.
void RaiseOpenFileLimit();

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_HOST_H_
