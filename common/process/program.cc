#include "common/process/program.h"

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "common/base/text.h"
#include "common/base/version.h"

namespace gradmesh {
namespace {

constexpr int kBadInputStatus = 2;

}  // namespace

std::optional<int> StartProgram(CLI::App& app, int argc, char** argv) {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  // Inherited as "ignore", this would make children vanish before we learn how they ended.
  std::signal(SIGCHLD, SIG_DFL);
  // A limit on the size of files is a full disk, not a reason to die.
  std::signal(SIGXFSZ, SIG_IGN);
  app.set_version_flag("--version", absl::StrCat(app.get_name(), " ", kVersion));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadInputStatus;
  }
  return std::nullopt;
}

int FinishProgram(const CLI::App& app, const absl::Status& status) {
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << app.get_name() << ": " << Printable(status.message()) << '\n';
  return absl::IsInvalidArgument(status) ? kBadInputStatus : EXIT_FAILURE;
}

}  // namespace gradmesh
