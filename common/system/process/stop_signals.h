#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_STOP_SIGNALS_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_STOP_SIGNALS_H_

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace gradmesh {

// From now on, SIGINT, SIGTERM and SIGHUP only ask the program to stop.
void CatchStopSignals();

// Returns whether the program has been asked to stop.
bool AwaitStopSignal(absl::Duration timeout);
// How often it has been asked. A SIGHUP counts only as the first, since one cause may send several.
int StopSignalCount();
// CANCELLED once it has been asked.
absl::Status InterruptionBySignal();

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_STOP_SIGNALS_H_
