#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_PROGRAM_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_PROGRAM_H_

#include <string>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"
#include "common/system/rpc/endpoint.h"

// What the main functions of all gradmesh programs share.
namespace gradmesh {

// Adds --config: a TOML file whose keys are the names of options. It gives those that have no flag
// or environment variable. Options of the type PATH are relative to it. `fallback` need not exist.
void AddConfigOption(CLI::App& app, const std::string& fallback = "");
void AddEndpointOptions(CLI::App& app, EndpointFlags& flags);
// Adds --certificate and --key.
void AddTlsOptions(CLI::App& app, TlsFiles& files);

// Sets up logging and parses the command line. Ends the program if there is no more to do.
void StartProgram(CLI::App& app, int argc, char** argv);

// Prints an error, and exits with 0 for success, 2 for bad input and 1 for any other failure.
[[noreturn]] void EndProgram(const CLI::App& app, const absl::Status& status);

// Runs no exit handlers and no static destructors: gRPC's threads cannot be joined, and would still
// use what those of OpenSSL and other libraries free. So a program must not return from main.
[[noreturn]] void Exit(int status);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_PROGRAM_H_
