#ifndef GRADMESH_COMMON_PROCESS_PROGRAM_H_
#define GRADMESH_COMMON_PROCESS_PROGRAM_H_

#include <optional>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"

// What the main functions of all gradmesh programs share.
namespace gradmesh {

// Sets up logging and parses the command line. Returns an exit status if there is no more to do.
std::optional<int> StartProgram(CLI::App& app, int argc, char** argv);

// Prints an error, and returns 0 for success, 2 for bad input and 1 for any other failure.
int FinishProgram(const CLI::App& app, const absl::Status& status);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_PROCESS_PROGRAM_H_
