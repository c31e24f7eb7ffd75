#include "coordinator/persistence/job_folder.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/handover.h"
#include "common/checkpoint/model_files.h"
#include "common/checkpoint/redaction.h"
#include "common/checkpoint/resumable.h"
#include "common/checkpoint/trained_model.h"
#include "common/job/batch_schedule.h"
#include "common/job/prepared_manifest.h"
#include "common/job/reflection.h"
#include "common/storage/weight_files.h"
#include "coordinator/persistence/handed_over.h"
#include "nlohmann/json.hpp"

namespace gradmesh::coordinator {
namespace {

constexpr int64_t kPartBytes = 1 << 20;
constexpr int64_t kLargestDescription = 1 << 30;

std::string JsonLine(const v1::Record& record) {
  if (record.has_step()) {
    const v1::StepRecord& step = record.step();
    std::string line =
        absl::StrCat(R"({"step": )", step.step(), R"(, "epoch": )", step.epoch(), R"(, "loss": )",
                     std::isfinite(step.loss()) ? FormatNumber(step.loss()) : "null",
                     R"(, "seconds": )", step.seconds());
    if (step.loss_scale() > 0) {
      absl::StrAppend(&line, R"(, "loss_scale": )", FormatNumber(step.loss_scale()));
    }
    return absl::StrCat(line, step.skipped() ? R"(, "skipped": true)" : "", "}\n");
  }
  const auto format = [](std::string* out, const v1::EvalRecord::Entry& entry) {
    absl::StrAppend(out, nlohmann::json(entry.name()).dump(), ": ", FormatNumber(entry.value()));
  };
  return absl::StrCat(R"({"step": )", record.eval().step(), R"(, "eval": {)",
                      absl::StrJoin(record.eval().metrics(), ", ", format), "}}\n");
}

// Returns whether the job was refused before it could change anything of a run in its folder.
bool WasRefused(const v1::Job& job) {
  return job.failure().bad_input() && !job.has_plan() && job.resumed_job() == 0;
}

absl::StatusOr<std::vector<v1::Checkpoint>> ListIntact(FileSystem& files,
                                                       const std::string& job_directory,
                                                       const v1::JobRecord& record,
                                                       std::vector<v1::Checkpoint>& damaged) {
  GM_ASSIGN_OR_RETURN(std::vector<v1::Checkpoint> all, checkpoint::List(files, job_directory));
  std::vector<v1::Checkpoint> intact;
  for (v1::Checkpoint& checkpoint : all) {
    const auto known =
        std::ranges::find(record.damaged(), checkpoint.directory(), &v1::Checkpoint::directory);
    if (known != record.damaged().end()) checkpoint.set_damage(known->damage());
    (checkpoint.damage().empty() ? intact : damaged).push_back(std::move(checkpoint));
  }
  return intact;
}

}  // namespace

absl::StatusOr<std::string> JobFolder::NewestCheckpoint(const v1::JobRecord& record) const {
  std::vector<std::string> directories = {directory_};
  directories.insert(directories.end(), record.earlier_directories().begin(),
                     record.earlier_directories().end());
  for (const std::string& directory : directories) {
    std::vector<v1::Checkpoint> damaged;
    const auto intact = ListIntact(*files_, directory, record, damaged);
    // The rewind reports any other error, as a failure of the job.
    if (IsOutage(intact.status())) return intact.status();
    if (intact.ok() && !intact->empty()) return intact->back().directory();
  }
  return "";
}

absl::StatusOr<int> JobFolder::LastAttempt() const {
  GM_ASSIGN_OR_RETURN(const auto names, ListIfExists(*files_, Path(job_files::kAttempts)));
  int last = 0;
  for (const std::string& name : names) {
    if (int number = 0; absl::SimpleAtoi(name, &number)) last = std::max(last, number);
  }
  // In an object store, an attempt may have saved a checkpoint before its log was uploaded.
  GM_ASSIGN_OR_RETURN(const int last_writer, checkpoint::LastWriter(*files_, directory_));
  return std::max(last, last_writer);
}

absl::StatusOr<int> JobFolder::AddRecords(const v1::AttemptReport& report) {
  if (report.records().empty()) return 0;
  if (!records_) {
    // This also drops a last line that a crash has cut short. The worker will send it again.
    GM_ASSIGN_OR_RETURN(records_, CutMetrics(INT64_MAX));
  }
  const int64_t known = *records_ - report.first_record();
  if (known < 0) {
    return absl::DataLossError(
        absl::StrCat(Path(job_files::kMetrics), " has lost ", Counted(-known, "line")));
  }
  std::string lines;
  int added = 0;
  for (; known + added < report.records_size(); ++added) {
    lines += JsonLine(report.records(known + added));
  }
  // A full disk may take only some of the lines, so after an error they are counted again.
  const int64_t before = *std::exchange(records_, std::nullopt);
  GM_RETURN_IF_ERROR(AppendToFile(*files_, Path(job_files::kMetrics), lines));
  records_ = before + added;
  // The lines that an outage has kept out of job.log need not wait for the job's next event.
  WriteHistory().IgnoreError();
  return added;
}

absl::Status JobFolder::AddEvents(const v1::AttemptReport& report, int count) {
  for (int i = report.records_size() - count; i < report.records_size(); ++i) {
    events_.Add(report.records(i));
  }
  return count > 0 ? events_.Flush() : absl::OkStatus();
}

absl::StatusOr<bool> JobFolder::HasRun() const {
  GM_ASSIGN_OR_RETURN(const bool has_metrics, files_->Exists(Path(job_files::kMetrics)));
  if (has_metrics) return true;
  return files_->Exists(Path(job_files::kStatus));
}

absl::Status JobFolder::AddHistory(const v1::Job& job, absl::Time time, std::string_view text) {
  const std::string stamp = absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
  std::string& lines = WasRefused(job) ? refusal_ : unwritten_history_;
  if (std::ssize(lines) < kPartBytes) {
    absl::StrAppend(&lines, stamp, " ", checkpoint::RedactedEvent(job, text), "\n");
  }
  if (WasRefused(job) && text.ends_with(job.reason())) {
    short_refusal_ = stamp + " failed: this job cannot resume the run\n";
  }
  return WriteHistory();
}

absl::Status JobFolder::WriteHistory() {
  if (!refusal_.empty()) {
    // The refusal may quote the data, and an earlier run's folder has a model, which people share.
    GM_ASSIGN_OR_RETURN(const bool has_run, HasRun());
    unwritten_history_ += has_run ? short_refusal_ : refusal_;
    refusal_.clear();
    short_refusal_.clear();
  }
  if (unwritten_history_.empty()) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const auto file, files_->Edit(Path(job_files::kHistory)));
  GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  if (absl::Status status = file->WriteAt(size, unwritten_history_); !status.ok()) {
    file->Resize(size).IgnoreError();  // A full disk may have taken half a line.
    return status;
  }
  unwritten_history_.clear();
  return absl::OkStatus();
}

absl::Status JobFolder::Finalize(const v1::Job& job) {
  absl::Status first_error;
  const auto go_on_after = [&](const absl::Status& status) {
    first_error.Update(status);
    return IsOutage(status) ? status : absl::OkStatus();
  };
  if (job.spec().has_profile()) GM_RETURN_IF_ERROR(go_on_after(PublishProfile()));
  first_unswept_attempt_ = 1;
  GM_RETURN_IF_ERROR(go_on_after(DiscardStaged()));
  GM_RETURN_IF_ERROR(go_on_after(WriteHistory()));
  // In an object store, this uploads the logs.
  GM_RETURN_IF_ERROR(go_on_after(files_->SyncDirectory(directory_)));
  GM_RETURN_IF_ERROR(go_on_after(WriteStatus(job)));
  return first_error;
}

absl::Status JobFolder::WriteStatus(const v1::Job& job) const {
  GM_ASSIGN_OR_RETURN(const bool is_refused_resume, WasRefused(job) ? HasRun() : false);
  if (!is_refused_resume) {
    return WriteFile(*files_, Path(job_files::kStatus), ToJson(checkpoint::Redacted(job)));
  }
  // The earlier run stays as it was, so the folder of the attempt that prepared the data goes.
  if (job.workers().empty()) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const int last, LastAttempt());
  return files_->RemoveAll(job_files::AttemptDirectory(directory_, last));
}

absl::StatusOr<v1::Checkpoint> JobFolder::Commit(int attempt,
                                                 v1::CheckpointManifest manifest) const {
  *manifest.mutable_job() = checkpoint::Redacted(manifest.job());
  *manifest.mutable_data() = checkpoint::Redacted(manifest.data());
  GM_RETURN_IF_ERROR(SyncMetrics());
  GM_RETURN_IF_ERROR(checkpoint::Commit(*files_, job_files::AttemptDirectory(directory_, attempt),
                                        directory_, manifest));
  return checkpoint::Summarize(
      checkpoint::DirectoryOf(directory_, manifest.state().position().step()), manifest);
}

absl::Status JobFolder::Discard(int attempt, int64_t up_to_step) const {
  GM_RETURN_IF_ERROR(checkpoint::RemoveLeftovers(*files_, directory_, up_to_step));
  return checkpoint::RemoveStaged(*files_, job_files::AttemptDirectory(directory_, attempt),
                                  up_to_step);
}

absl::Status JobFolder::DiscardStaged() {
  GM_ASSIGN_OR_RETURN(const int last, LastAttempt());
  absl::Status status = checkpoint::RemoveLeftovers(*files_, directory_);
  std::vector<std::string> drafted = {Path(job_files::kStatus), Path(job_files::kProfile)};
  if (IsUrl(directory_)) drafted.push_back(Path(job_files::kCheckpoints));
  for (int attempt = first_unswept_attempt_; attempt <= last && !IsOutage(status); ++attempt) {
    const std::string folder = job_files::AttemptDirectory(directory_, attempt);
    GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListIfExists(*files_, folder));
    for (const std::string& name : names) {
      if (name == job_files::kCheckpoints || IsWeightsName(name) ||
          checkpoint::IsHandoverName(name)) {
        status.Update(files_->RemoveAll(JoinPath(folder, name)));
      }
    }
    drafted.push_back(folder);
  }
  status.Update(files_->RemoveDrafts(drafted));
  // A process of the last attempt may still be writing.
  if (status.ok()) first_unswept_attempt_ = std::max(last, 1);
  return status;
}

absl::Status JobFolder::PublishProfile() const {
  GM_ASSIGN_OR_RETURN(const int last, LastAttempt());
  for (int attempt = 1; attempt <= last; ++attempt) {
    const absl::Status moved = files_->Move(
        JoinPath(job_files::AttemptDirectory(directory_, attempt), job_files::kProfile),
        Path(job_files::kProfile));
    if (!absl::IsNotFound(moved)) GM_RETURN_IF_ERROR(moved);
  }
  return absl::OkStatus();
}

absl::StatusOr<RewindResult> JobFolder::Rewind(const v1::JobRecord& record) {
  GM_RETURN_IF_ERROR(CommitHandedOver(*files_, *this, record));
  GM_ASSIGN_OR_RETURN(const bool has_model, checkpoint::HasWeights(*files_, directory_));
  if (record.job().has_plan()) {
    GM_ASSIGN_OR_RETURN(
        const bool has_data,
        files_->Exists(JoinPath(record.train().data().directory(), kPreparedManifest)));
    if (!has_data) return RewindResult{.lacks_data = true};
  }
  RewindResult found = {.model_files =
                            checkpoint::ModelFiles(record.job().spec(), record.train().program())};
  std::string source = directory_;
  GM_ASSIGN_OR_RETURN(found.checkpoints, ListIntact(*files_, directory_, record, found.damaged));
  const std::vector<v1::Checkpoint> own_damaged = found.damaged;
  std::vector<v1::Checkpoint> intact = found.checkpoints;
  for (const std::string& earlier : record.earlier_directories()) {
    if (!intact.empty()) break;
    source = earlier;
    GM_ASSIGN_OR_RETURN(intact, ListIntact(*files_, earlier, record, found.damaged));
  }
  int64_t lines = 0;
  if (!intact.empty()) {
    found.directory = intact.back().directory();
    GM_ASSIGN_OR_RETURN(const v1::CheckpointManifest manifest,
                        checkpoint::ReadManifest(*files_, found.directory));
    GM_RETURN_IF_ERROR(checkpoint::CheckResumable(manifest, record));
    found.weights_digest = manifest.data().weights_digest();
    found.position = manifest.state().position();
    lines = manifest.state().records();
    if (!checkpoint::MonitorTheSame(manifest.job(), record.job().spec())) {
      for (v1::Checkpoint& checkpoint : found.checkpoints) checkpoint.clear_score();
    }
  } else if (!record.job().has_plan() && has_model) {
    return BadInput("cannot resume: ", directory_,
                    " has a model, but no whole checkpoint to go on from");
  }
  if (has_model) GM_RETURN_IF_ERROR(CheckGetsAsFarAsModel(record, found.position));

  for (const v1::Checkpoint& damaged : own_damaged) {
    GM_RETURN_IF_ERROR(checkpoint::SetAside(*files_, damaged.directory()));
  }
  GM_RETURN_IF_ERROR(checkpoint::RemoveLeftovers(*files_, directory_));
  // This may fail, because a process of an old attempt may still be writing there.
  DiscardStaged().IgnoreError();
  records_.reset();
  events_.Rewind();
  if (source != directory_) GM_RETURN_IF_ERROR(CopyMetricsFrom(source));
  GM_ASSIGN_OR_RETURN(const bool has_metrics, files_->Exists(Path(job_files::kMetrics)));
  if (!has_metrics) return found;
  GM_ASSIGN_OR_RETURN(found.records, CutMetrics(lines));
  GM_RETURN_IF_ERROR(SyncMetrics());
  return found;
}

absl::Status JobFolder::CheckGetsAsFarAsModel(const v1::JobRecord& record,
                                              const v1::Position& start) const {
  const v1::JobSpec& spec = record.job().spec();
  int64_t steps = BatchSchedule(spec, record.train().data(), start).last_step();
  int64_t trained = 0;
  GM_ASSIGN_OR_RETURN(const v1::Job ended, checkpoint::ReadStatus(*files_, directory_));
  if (ended.state() == v1::Job::SUCCEEDED) {
    trained = ended.progress().last_step().step();
  } else if (const auto model = checkpoint::ReadModelManifest(*files_, directory_);
             IsOutage(model.status())) {
    return model.status();
  } else if (model.ok() && model->data().train_rows() > 0 &&
             model->job().train().batch_size() > 0) {
    // Only the length that the model's job asked for is known, so both count from the beginning.
    trained = BatchSchedule(model->job(), model->data()).last_step();
    steps = BatchSchedule(spec, record.train().data()).last_step();
  }
  if (steps >= trained) return absl::OkStatus();
  return BadField("train", "cannot resume: ", directory_, " has a model of ",
                  Counted(trained, "step"), ", which this job would replace with one of ",
                  FormatCount(steps), "; ask for more steps or epochs, or move the model away");
}

absl::Status JobFolder::PublishModel(int attempt, const v1::Job& job) const {
  GM_RETURN_IF_ERROR(SyncMetrics());
  const std::string folder = job_files::AttemptDirectory(directory_, attempt);
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> staged, ListIfExists(*files_, folder));
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> present, ListIfExists(*files_, directory_));
  const auto has = [](const auto& names, std::string_view name) {
    return std::ranges::count(names, name) > 0;
  };
  // An earlier model's index must never name a mixture of its files and this model's.
  if (has(staged, job_files::kWeightsIndex) && has(present, job_files::kWeightsIndex)) {
    GM_RETURN_IF_ERROR(files_->RemoveAll(Path(job_files::kWeightsIndex)));
  }
  std::vector<std::string> paths;
  for (const std::string& name : job.model_files()) {
    paths.push_back(Path(name));
    const absl::Status moved = files_->Move(JoinPath(folder, name), Path(name));
    // A call that was cut short has moved the file already.
    if (absl::IsNotFound(moved) && has(present, name)) continue;
    GM_RETURN_IF_ERROR(moved);
    GM_RETURN_IF_ERROR(files_->SyncDirectory(directory_));
  }
  files_->RemoveDrafts(paths).IgnoreError();
  // An earlier model in other files would hide this one, or take space.
  for (const std::string& name : present) {
    if (job.spec().has_apply() || !IsWeightsName(name)) continue;
    if (!has(job.model_files(), name)) GM_RETURN_IF_ERROR(files_->RemoveAll(Path(name)));
  }
  return files_->SyncDirectory(directory_);
}

absl::StatusOr<std::string> JobFolder::ReadLog(const v1::ReadLogRequest& request,
                                               int attempt) const {
  const std::string path =
      request.has_rank()
          ? job_files::RankLog(job_files::AttemptDirectory(directory_, attempt), request.rank())
          : Path(job_files::kHistory);
  const absl::StatusOr<v1::ReadJobFileResponse> part = ReadPart(path, request.offset());
  if (absl::IsNotFound(part.status())) return "";
  GM_RETURN_IF_ERROR(part.status());
  return part->data();
}

absl::StatusOr<v1::ReadJobFileResponse> JobFolder::Read(
    const v1::ReadJobFileRequest& request) const {
  const std::string path = Path(request.name());
  if (request.name() != job_files::kModelManifest || request.offset() < 0) {
    absl::StatusOr<v1::ReadJobFileResponse> part = ReadPart(path, request.offset());
    const bool has_no_steps =
        request.name() == job_files::kMetrics && absl::IsNotFound(part.status());
    return has_no_steps ? v1::ReadJobFileResponse() : std::move(part);
  }
  GM_ASSIGN_OR_RETURN(std::string text, ReadFile(*files_, path, kLargestDescription));
  text = checkpoint::RedactedModelManifest(std::move(text));
  v1::ReadJobFileResponse part;
  part.set_size(std::ssize(text));
  part.set_data(text.substr(std::min(request.offset(), part.size()), kPartBytes));
  return part;
}

absl::StatusOr<v1::ReadJobFileResponse> JobFolder::ReadPart(const std::string& path,
                                                            int64_t offset) const {
  if (offset < 0) return BadInput("found the offset ", offset, ", but it must be at least 0");
  v1::ReadJobFileResponse part;
  GM_RETURN_IF_ERROR(ReadLatest(*files_, path, [&](const File& file) {
    GM_ASSIGN_OR_RETURN(const int64_t size, file.Size());
    part.set_size(size);
    std::string& data = *part.mutable_data();
    data.resize(std::clamp<int64_t>(size - offset, 0, kPartBytes));
    GM_ASSIGN_OR_RETURN(const int64_t count, file.ReadAt(offset, data));
    data.resize(count);
    return absl::OkStatus();
  }));
  return part;
}

absl::Status JobFolder::SyncMetrics() const {
  GM_ASSIGN_OR_RETURN(const auto metrics, files_->Edit(Path(job_files::kMetrics)));
  return metrics->Sync();
}

absl::StatusOr<int64_t> JobFolder::CutMetrics(int64_t lines) const {
  GM_ASSIGN_OR_RETURN(const auto file, files_->Edit(Path(job_files::kMetrics)));
  GM_ASSIGN_OR_RETURN(const auto text, file->Map());
  int64_t kept = 0;
  size_t end = 0;
  for (; kept < lines && text->find('\n', end) != std::string_view::npos; ++kept) {
    end = text->find('\n', end) + 1;
  }
  GM_RETURN_IF_ERROR(file->Resize(static_cast<int64_t>(end)));
  return kept;
}

absl::Status JobFolder::CopyMetricsFrom(const std::string& job_directory) const {
  const auto earlier = files_->Open(JoinPath(job_directory, job_files::kMetrics));
  if (absl::IsNotFound(earlier.status())) return absl::OkStatus();
  GM_RETURN_IF_ERROR(earlier.status());
  GM_ASSIGN_OR_RETURN(const auto text, (*earlier)->Map());
  GM_RETURN_IF_ERROR(CutMetrics(0).status());
  return AppendToFile(*files_, Path(job_files::kMetrics), *text);
}

}  // namespace gradmesh::coordinator
