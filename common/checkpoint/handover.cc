#include "common/checkpoint/handover.h"

#include <climits>

#include "absl/crc/crc32c.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh::checkpoint {
namespace {

// The name is hidden, so that it cannot be that of a model's attachment.
constexpr std::string_view kHandoverPrefix = ".handover-";
constexpr std::string_view kHandoverSuffix = ".pb";

// Returns the file's first line, which has the format's version and a checksum of the rest.
std::string HandoverHeader(std::string_view message) {
  return absl::StrFormat("gradmesh handover 1 %08x\n",
                         static_cast<uint32_t>(absl::ComputeCrc32c(message)));
}

}  // namespace

absl::Status WriteHandover(FileSystem& files, const std::string& attempt_directory, int first_rank,
                           const v1::AttemptReport& report) {
  const std::string message = report.SerializeAsString();
  const std::string name = absl::StrCat(kHandoverPrefix, first_rank, kHandoverSuffix);
  return WriteFile(files, JoinPath(attempt_directory, name), HandoverHeader(message) + message);
}

absl::StatusOr<std::vector<v1::AttemptReport>> ReadHandovers(FileSystem& files,
                                                             const std::string& attempt_directory) {
  GM_ASSIGN_OR_RETURN(const auto names, ListIfExists(files, attempt_directory));
  std::vector<v1::AttemptReport> reports;
  for (const std::string& name : names) {
    if (!IsHandoverName(name)) continue;
    const std::string path = JoinPath(attempt_directory, name);
    GM_ASSIGN_OR_RETURN(const std::string text, ReadFile(files, path, INT_MAX));
    const std::string_view message = std::string_view(text).substr(text.find('\n') + 1);
    v1::AttemptReport report;
    if (text.starts_with(HandoverHeader(message)) && report.ParseFromString(message)) {
      reports.push_back(std::move(report));
    } else {
      ABSL_LOG(WARNING) << Printable(path) << " is damaged, so its checkpoint is not committed";
    }
  }
  return reports;
}

bool IsHandoverName(std::string_view name) {
  return name.starts_with(kHandoverPrefix) && name.ends_with(kHandoverSuffix);
}

}  // namespace gradmesh::checkpoint
