// What the `gradmesh` command does when its standard output or error is closed.

#ifndef GRADMESH_CLIENT_CLI_DISPLAY_STREAMS_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_STREAMS_H_

namespace gradmesh::cli {

// Opens /dev/null for each standard stream that is not open. Otherwise the next file that is opened
// would get the stream's descriptor, and with it the command's messages.
void OpenMissingStreams();

// Drops what was printed for a reader that has gone, so that the command does not fail for it.
void DiscardUnreadOutput();

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_STREAMS_H_
