// The start-up and exit code that all gradmesh programs share: common options, logging and exit
// statuses.

#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_PROGRAM_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_PROGRAM_H_

#include <string>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"
#include "common/system/rpc/endpoint.h"

namespace gradmesh {

// Adds --config, a TOML file whose keys are the names of options. It supplies the options that no
// flag or environment variable has set, and those of the type PATH are relative to its folder.
// `fallback` is the default file, which need not exist.
void AddConfigOption(CLI::App& app, const std::string& fallback = "");
// Adds --coordinator, --ca and --token-file.
void AddEndpointOptions(CLI::App& app, EndpointFlags& flags);
// Adds --certificate and --key.
void AddTlsOptions(CLI::App& app, TlsFiles& files);

// Sets up logging, and parses the command line and the config file. Exits after --help, --version
// or a usage error.
void StartProgram(CLI::App& app, int argc, char** argv);

// Returns whether printing has failed because a pipe's reader or the terminal has gone.
bool HasUnreadOutput();

// Prints the error, if any, and exits with 0 for success, 2 for bad input and 1 for any other
// failure. A program that has only lost the reader of its output exits with 141, and says nothing.
[[noreturn]] void EndProgram(const CLI::App& app, const absl::Status& status);

// Exits without running exit handlers or static destructors. gRPC's threads cannot be joined, and
// would go on using what the handlers of OpenSSL and other libraries free. For the same reason, a
// program must never return from main.
[[noreturn]] void Exit(int status);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_PROGRAM_H_
