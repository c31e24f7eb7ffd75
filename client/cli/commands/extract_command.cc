#include <unistd.h>

#include <cerrno>
#include <string>

#include "client/cli/commands/commands.h"
#include "common/system/process/process.h"

namespace gradmesh::cli {

// The Python client knows only where this program is, and gradmesh-prepare alone has the readers.
absl::Status Extract(const Arguments& arguments) {
  const std::string reader = SiblingProgram("gradmesh-prepare");
  execl(reader.c_str(), reader.c_str(), "extract", arguments.job.path.c_str(), nullptr);
  return absl::ErrnoToStatus(errno, "cannot start " + reader);
}

}  // namespace gradmesh::cli
