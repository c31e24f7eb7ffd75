#ifndef GRADMESH_CLIENT_CLI_COMMANDS_COMMAND_LINE_H_
#define GRADMESH_CLIENT_CLI_COMMANDS_COMMAND_LINE_H_

namespace gradmesh::cli {

// Parses the command line, runs the command that it names, and exits: with 0 for success, 2 if the
// command line, the job or the data is wrong, and 1 for any other failure.
[[noreturn]] void RunCommandLine(int argc, char** argv);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_COMMANDS_COMMAND_LINE_H_
