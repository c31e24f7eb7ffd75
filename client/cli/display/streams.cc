#include "client/cli/display/streams.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <iostream>

namespace gradmesh::cli {
namespace {

// Returns whether printing has failed because a pipe's reader or the terminal has gone.
bool HasUnreadOutput() {
  pollfd output = {.fd = STDOUT_FILENO};
  return !std::cout.flush() && poll(&output, 1, 0) > 0;
}

}  // namespace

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
