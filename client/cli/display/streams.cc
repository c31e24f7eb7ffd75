#include "client/cli/display/streams.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <csignal>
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

void SurviveClosedPipes() {
  // Unlike SIG_IGN, a handler is not passed on to the programs that this one starts.
  std::signal(SIGPIPE, [](int /*signal*/) {});
}

void DiscardUnreadOutput() {
  if (!HasUnreadOutput()) return;
  if (std::freopen("/dev/null", "w", stdout) != nullptr) std::cout.clear();
}

void EndIfOutputIsUnread() {
  if (!HasUnreadOutput()) return;
  std::signal(SIGPIPE, SIG_DFL);
  std::raise(SIGPIPE);
}

}  // namespace gradmesh::cli
