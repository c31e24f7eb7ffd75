#include "common/checkpoint/handover.h"

#include <climits>

#include "absl/log/absl_log.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/checksums.h"

namespace gradmesh::checkpoint {
namespace {

// The name is hidden, so that it cannot be that of a model's attachment.
constexpr std::string_view kHandoverPrefix = ".handover-";
constexpr std::string_view kHandoverSuffix = ".pb";
// This line follows that of the checksum, and has the format's version.
constexpr std::string_view kHandoverLine = "gradmesh handover 1\n";

}  // namespace

absl::Status WriteHandover(FileSystem& files, const std::string& attempt_directory, int first_rank,
                           const v1::AttemptReport& report) {
  const std::string contents = absl::StrCat(kHandoverLine, report.SerializeAsString());
  const std::string name = absl::StrCat(kHandoverPrefix, first_rank, kHandoverSuffix);
  return WriteFile(files, JoinPath(attempt_directory, name), WithChecksumLine(contents));
}

absl::StatusOr<std::vector<v1::AttemptReport>> ReadHandovers(FileSystem& files,
                                                             const std::string& attempt_directory) {
  GM_ASSIGN_OR_RETURN(const auto names, ListIfExists(files, attempt_directory));
  std::vector<v1::AttemptReport> reports;
  for (const std::string& name : names) {
    if (!IsHandoverName(name)) continue;
    const std::string path = JoinPath(attempt_directory, name);
    GM_ASSIGN_OR_RETURN(const std::string text, ReadFile(files, path, INT_MAX));
    std::string_view contents = CheckedContents(text).value_or("");
    v1::AttemptReport report;
    if (absl::ConsumePrefix(&contents, kHandoverLine) && report.ParseFromString(contents)) {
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
