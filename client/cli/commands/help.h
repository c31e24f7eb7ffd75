#ifndef GRADMESH_CLIENT_CLI_COMMANDS_HELP_H_
#define GRADMESH_CLIENT_CLI_COMMANDS_HELP_H_

#include <memory>
#include <string>
#include <string_view>

#include "CLI/CLI.hpp"

// The layout of --help, and the messages for a command line that cannot be parsed. The help of each
// command and flag is beside its definition, in command_line.cc.
namespace gradmesh::cli {

// Returns a formatter that lists each command with only the first line of its description, and
// prints footers as they are written.
std::shared_ptr<CLI::FormatterBase> NewHelpFormatter();

// Returns the lines to print when `app` has failed to parse its arguments, of which `first_word`
// is the first, or empty if there was none. An unknown command is named, with the likeliest one.
std::string ExplainParseError(const CLI::App& app, std::string_view first_word,
                              const CLI::Error& error);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_COMMANDS_HELP_H_
