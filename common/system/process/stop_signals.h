// Turns SIGINT, SIGTERM and SIGHUP into a request to stop, which any thread can poll or wait for.

#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_STOP_SIGNALS_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_STOP_SIGNALS_H_

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace gradmesh {

// Installs the handlers. Call this once, before the other functions. Under nohup, SIGHUP stays
// ignored.
void CatchStopSignals();

// Waits up to `timeout`, and returns whether the program has been asked to stop.
bool AwaitStopSignal(absl::Duration timeout);
// Returns the number of stop signals so far. A SIGHUP counts only if it is the first, since one
// hang-up may send several.
int StopSignalCount();
// Returns CANCELLED once a stop signal has come, and OK before.
absl::Status InterruptionBySignal();

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_STOP_SIGNALS_H_
