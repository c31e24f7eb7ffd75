#include "coordinator/job_folder.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"
#include "nlohmann/json.hpp"

namespace gradmesh::coordinator {
namespace {

constexpr int64_t kLogBytes = 1 << 20;

std::string JsonLine(const v1::Record& record) {
  if (record.has_step()) {
    const v1::StepRecord& step = record.step();
    return absl::StrCat(R"({"step": )", step.step(), R"(, "epoch": )", step.epoch(),
                        R"(, "loss": )", FormatNumber(step.loss()), R"(, "seconds": )",
                        step.seconds(), "}\n");
  }
  const auto format = [](std::string* out, const v1::EvalRecord::Entry& entry) {
    absl::StrAppend(out, nlohmann::json(entry.name()).dump(), ": ", FormatNumber(entry.value()));
  };
  return absl::StrCat(R"({"step": )", record.eval().step(), R"(, "eval": {)",
                      absl::StrJoin(record.eval().metrics(), ", ", format), "}}\n");
}

}  // namespace

absl::StatusOr<int> JobFolder::AddRecords(const v1::AttemptReport& report) {
  if (report.records().empty()) return 0;
  if (!records_) {
    GM_ASSIGN_OR_RETURN(records_, CountRecords());
  }
  const int64_t known = *records_ - report.first_record();
  if (known < 0) {
    return absl::DataLossError(
        absl::StrCat(Path(job_files::kMetrics), " has lost ", Counted(-known, "line")));
  }
  std::string lines;
  int added = 0;
  for (; known + added < report.records_size(); ++added)
    lines += JsonLine(report.records(known + added));
  GM_RETURN_IF_ERROR(AppendToFile(*files_, Path(job_files::kMetrics), lines));
  *records_ += added;
  return added;
}

absl::Status JobFolder::AddHistory(absl::Time time, std::string_view text) const {
  const std::string stamp = absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
  return AppendToFile(*files_, Path(job_files::kHistory), absl::StrCat(stamp, " ", text, "\n"));
}

absl::Status JobFolder::WriteStatus(const v1::Job& job) const {
  const std::string path = Path(job_files::kStatus);
  GM_RETURN_IF_ERROR(WriteFile(*files_, path + ".draft", ToJson(job)));
  return files_->Rename(path + ".draft", path);
}

absl::Status JobFolder::PublishModel(int attempt) const {
  GM_ASSIGN_OR_RETURN(const auto metrics,
                      files_->Open(Path(job_files::kMetrics), FileSystem::Mode::kWrite));
  GM_RETURN_IF_ERROR(metrics->Sync());
  for (const std::string_view name : job_files::kModel) {
    const std::string draft = JoinPath(job_files::AttemptDirectory(directory_, attempt), name);
    if (!files_->Exists(draft) && files_->Exists(Path(name))) continue;
    GM_RETURN_IF_ERROR(files_->Rename(draft, Path(name)));
    GM_RETURN_IF_ERROR(files_->SyncDirectory(directory_));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> JobFolder::ReadLog(const v1::ReadLogRequest& request,
                                               int attempt) const {
  const std::string path =
      request.has_rank()
          ? job_files::RankLog(job_files::AttemptDirectory(directory_, attempt), request.rank())
          : Path(job_files::kHistory);
  if (!files_->Exists(path)) return "";
  GM_ASSIGN_OR_RETURN(const auto file, files_->Open(path, FileSystem::Mode::kRead));
  std::string text(kLogBytes, '\0');
  GM_ASSIGN_OR_RETURN(const int64_t count, file->ReadAt(request.offset(), text));
  text.resize(count);
  return text;
}

// Also drops a last line that a crash has cut short. The worker will send it again.
absl::StatusOr<int64_t> JobFolder::CountRecords() const {
  GM_ASSIGN_OR_RETURN(const auto file,
                      files_->Open(Path(job_files::kMetrics), FileSystem::Mode::kWrite));
  GM_ASSIGN_OR_RETURN(const auto text, file->Map());
  const int64_t lines = std::ranges::count(*text, '\n');
  GM_RETURN_IF_ERROR(file->Resize(static_cast<int64_t>(text->rfind('\n') + 1)));
  return lines;
}

}  // namespace gradmesh::coordinator
