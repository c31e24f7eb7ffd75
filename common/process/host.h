#ifndef GRADMESH_COMMON_PROCESS_HOST_H_
#define GRADMESH_COMMON_PROCESS_HOST_H_

#include <string>

#include "absl/time/time.h"

namespace gradmesh {

std::string HostName();

// The cores that this process may run on.
int UsableCores();

// From now on, SIGINT, SIGTERM and SIGHUP only ask the program to stop.
void CatchStopSignals();

// Returns whether the program has been asked to stop.
bool AwaitStopSignal(absl::Duration timeout);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_PROCESS_HOST_H_
