#include "client/cli/local/data_reader.h"

#include "common/base/status.h"
#include "common/storage/file_system.h"
#include "common/system/process/process.h"
#include "common/system/process/scratch_directory.h"
#include "common/system/process/stop_signals.h"

namespace gradmesh::cli {

absl::StatusOr<std::string> AskDataReader(const v1::DataSpec& data,
                                          std::vector<std::string> arguments) {
  FileSystem& files = LocalFileSystem();
  GM_ASSIGN_OR_RETURN(const auto scratch, ScratchDirectory::Create());
  const std::string folder = scratch->path();
  const std::string log = JoinPath(folder, "log");
  GM_RETURN_IF_ERROR(WriteFile(files, JoinPath(folder, "data"), data.SerializeAsString()));
  arguments.insert(arguments.begin(), SiblingProgram("gradmesh-prepare"));
  arguments.insert(arguments.end(), {"--folder", folder});
  GM_ASSIGN_OR_RETURN(const auto reader, Child::Start({.arguments = arguments, .output = log}));
  while (!reader->process().AwaitEnd(absl::Milliseconds(50))) {
    if (StopSignalCount() > 0) return absl::CancelledError("interrupted");
  }
  absl::StatusOr<std::string> answer = ReadFile(files, JoinPath(folder, "answer"), INT32_MAX);
  if (answer.ok()) return answer;
  return absl::UnavailableError(absl::StrCat(
      "gradmesh-prepare ", reader->ExitDescription().value_or(""), ": ", LogTail(log)));
}

}  // namespace gradmesh::cli
