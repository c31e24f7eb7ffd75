// `gradmesh extract`, the hidden command through which the Python client reads data files.

#include <unistd.h>

#include <cerrno>
#include <string>

#include "client/cli/commands/commands.h"
#include "common/system/process/process.h"

namespace gradmesh::cli {

// Only gradmesh-prepare links the file readers, but the Python client knows only where `gradmesh`
// is. So this process replaces itself with gradmesh-prepare.
absl::Status Extract(const Arguments& arguments) {
  const std::string reader = SiblingProgram("gradmesh-prepare");
  execl(reader.c_str(), reader.c_str(), "extract", arguments.job.path.c_str(),
        arguments.lists_files ? "--files" : nullptr, nullptr);
  return absl::ErrnoToStatus(errno, "cannot start " + reader);
}

}  // namespace gradmesh::cli
