#include "client/cli/display/streams.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <iostream>

#include "common/system/process/program.h"

namespace gradmesh::cli {

void OpenMissingStreams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // A new descriptor gets the lowest free number.
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

void DiscardUnreadOutput() {
  if (!HasUnreadOutput()) return;
  if (std::freopen("/dev/null", "w", stdout) != nullptr) std::cout.clear();
}

}  // namespace gradmesh::cli
