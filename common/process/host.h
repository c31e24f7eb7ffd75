#ifndef GRADMESH_COMMON_PROCESS_HOST_H_
#define GRADMESH_COMMON_PROCESS_HOST_H_

#include <cstdint>
#include <string>

#include "absl/time/time.h"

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

// As far as the system lets it. The usual 1,024 are too few for a connection to each worker.
void RaiseOpenFileLimit();

// From now on, SIGINT, SIGTERM and SIGHUP only ask the program to stop.
void CatchStopSignals();

// Returns whether the program has been asked to stop.
bool AwaitStopSignal(absl::Duration timeout);
// How often it has been asked. A SIGHUP counts only as the first, since one cause may send several.
int StopSignalCount();

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_PROCESS_HOST_H_
