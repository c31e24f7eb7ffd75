// What the `gradmesh` command does when its standard output or error is closed.

#ifndef GRADMESH_CLIENT_CLI_DISPLAY_STREAMS_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_STREAMS_H_

namespace gradmesh::cli {

// Opens /dev/null for each standard stream that is not open. Otherwise the next file that is opened
// would get the stream's descriptor, and with it the command's messages.
void OpenMissingStreams();

// Makes a write to a pipe without a reader fail, and not kill this process. A command calls this
// before it starts a job that it has to save or clean up.
void SurviveClosedPipes();

// Drops what was printed for a reader that has gone, so that the command does not fail for it.
void DiscardUnreadOutput();

// Ends this process by SIGPIPE if it has printed for a reader that has gone, as `cat | head` ends.
void EndIfOutputIsUnread();

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_STREAMS_H_
