// The `gradmesh` command. commands/command_line.cc defines its commands, flags and help.

#include "client/cli/commands/command_line.h"

int main(int argc, char** argv) { gradmesh::cli::RunCommandLine(argc, argv); }
