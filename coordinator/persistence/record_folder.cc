#include "coordinator/persistence/record_folder.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/base/version.h"
#include "common/storage/checksums.h"
#include "nlohmann/json.hpp"

namespace gradmesh::coordinator {
namespace {

constexpr char kSummaryName[] = "cluster";
constexpr std::string_view kProgramSuffix = ".program";

}  // namespace

absl::StatusOr<RecordFolder::Listing> RecordFolder::List() const {
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListIfExists(files_, directory_));
  Listing listing;
  for (std::string_view name : names) {
    const bool is_program = absl::ConsumeSuffix(&name, kProgramSuffix);
    if (int64_t id = 0; absl::SimpleAtoi(name, &id) && id > 0) {
      (is_program ? listing.programs : listing.records).insert(id);
    }
  }
  return listing;
}

absl::StatusOr<RecordFolder::Summary> RecordFolder::ReadSummary() const {
  GM_ASSIGN_OR_RETURN(const std::string text, Read(kSummaryName));
  try {
    const nlohmann::json json = nlohmann::json::parse(text);
    Summary summary;
    json.at("storage_id").get_to(summary.cluster.storage_id);
    json.at("revision").get_to(summary.cluster.revision);
    json.at("last_id").get_to(summary.cluster.last_id);
    json.at("drained_workers").get_to(summary.cluster.drained_workers);
    json.at("copied_revision").get_to(summary.copied_revision);
    return summary;
  } catch (const nlohmann::json::exception&) {
    return Damaged(kSummaryName);
  }
}

absl::Status RecordFolder::WriteSummary(const Summary& summary) const {
  const nlohmann::json json = {{"storage_id", summary.cluster.storage_id},
                               {"revision", summary.cluster.revision},
                               {"last_id", summary.cluster.last_id},
                               {"drained_workers", summary.cluster.drained_workers},
                               {"copied_revision", summary.copied_revision}};
  return Write(kSummaryName, json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

absl::StatusOr<v1::JobRecord> RecordFolder::ReadRecord(int64_t id) const {
  return Parse(absl::StrCat(id), id);
}

absl::Status RecordFolder::WriteRecord(const v1::JobRecord& record) const {
  return Write(absl::StrCat(record.job().id()), record.SerializeAsString());
}

absl::Status RecordFolder::RemoveRecord(int64_t id) const {
  GM_RETURN_IF_ERROR(files_.RemoveAll(JoinPath(directory_, absl::StrCat(id))));
  const absl::Status synced = files_.SyncDirectory(directory_);
  return absl::IsNotFound(synced) ? absl::OkStatus() : synced;
}

absl::Status RecordFolder::ReadProgram(v1::JobRecord& record) const {
  const int64_t id = record.job().id();
  GM_ASSIGN_OR_RETURN(v1::JobRecord found, Parse(absl::StrCat(id, kProgramSuffix), id));
  if (found.program_fingerprint() != record.program_fingerprint() ||
      found.train().data().directory() != record.train().data().directory()) {
    return absl::NotFoundError(absl::StrCat(directory_, " lacks the Program of job ", id));
  }
  record.mutable_train()->mutable_program()->Swap(found.mutable_train()->mutable_program());
  return absl::OkStatus();
}

absl::Status RecordFolder::WriteProgram(const JobSnapshot& job) const {
  v1::JobRecord part;
  part.mutable_job()->set_id(job.record.job().id());
  part.set_program_fingerprint(job.record.program_fingerprint());
  part.mutable_train()->mutable_data()->set_directory(job.record.train().data().directory());
  *part.mutable_train()->mutable_program() = *job.program;
  return Write(absl::StrCat(part.job().id(), kProgramSuffix), part.SerializeAsString());
}

absl::Status RecordFolder::RemoveProgram(int64_t id) const {
  return files_.RemoveAll(JoinPath(directory_, absl::StrCat(id, kProgramSuffix)));
}

absl::StatusOr<std::string> RecordFolder::Read(const std::string& name) const {
  const std::string path = JoinPath(directory_, name);
  GM_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(files_, path, INT32_MAX));
  // The line after the checksum has the file's version.
  const std::string_view rest = CheckedContents(bytes).value_or("");
  const size_t end = rest.find('\n');
  int version = 0;
  if (end == std::string_view::npos || !absl::SimpleAtoi(rest.substr(0, end), &version)) {
    return Damaged(name);
  }
  GM_RETURN_IF_ERROR(Annotate(path, CheckFormatVersion("record", version, kDatabaseVersion)));
  return std::string(rest.substr(end + 1));
}

absl::StatusOr<v1::JobRecord> RecordFolder::Parse(const std::string& name, int64_t id) const {
  GM_ASSIGN_OR_RETURN(const std::string bytes, Read(name));
  v1::JobRecord record;
  if (!record.ParseFromString(bytes) || record.job().id() != id) return Damaged(name);
  return record;
}

absl::Status RecordFolder::Write(const std::string& name, std::string_view contents) const {
  const std::string rest = absl::StrCat(kDatabaseVersion, "\n", contents);
  return WriteFile(files_, JoinPath(directory_, name), WithChecksumLine(rest));
}

absl::Status RecordFolder::Damaged(const std::string& name) const {
  return absl::DataLossError(JoinPath(directory_, name) + " is damaged");
}

}  // namespace gradmesh::coordinator
