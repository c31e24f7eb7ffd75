#include "coordinator/persistence/job_folder.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/model_files.h"
#include "common/checkpoint/redaction.h"
#include "common/checkpoint/resumable.h"
#include "common/checkpoint/trained_model.h"
#include "common/job/batch_schedule.h"
#include "common/job/reflection.h"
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

std::optional<v1::CheckpointManifest> JobFolder::NewestCheckpoint(
    const v1::JobRecord& record) const {
  std::vector<std::string> directories = {directory_};
  directories.insert(directories.end(), record.earlier_directories().begin(),
                     record.earlier_directories().end());
  for (const std::string& directory : directories) {
    std::vector<v1::Checkpoint> damaged;
    const auto intact = ListIntact(*files_, directory, record, damaged);
    if (!intact.ok() || intact->empty()) continue;
    auto manifest = checkpoint::ReadManifest(*files_, intact->back().directory());
    if (manifest.ok()) return *std::move(manifest);
  }
  return std::nullopt;
}

int JobFolder::LastAttempt() const {
  int last = 0;
  for (const std::string& name :
       files_->List(Path(job_files::kAttempts)).value_or(std::vector<std::string>())) {
    if (int number = 0; absl::SimpleAtoi(name, &number)) last = std::max(last, number);
  }
  return last;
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
  return added;
}

absl::Status JobFolder::AddEvents(const v1::AttemptReport& report, int count) {
  for (int i = report.records_size() - count; i < report.records_size(); ++i) {
    events_.Add(report.records(i));
  }
  return count > 0 ? events_.Flush() : absl::OkStatus();
}

bool JobFolder::IsRefusedResume(const v1::Job& job) const {
  return job.failure().bad_input() && !job.has_plan() && job.resumed_job() == 0 &&
         (files_->Exists(Path(job_files::kMetrics)) || files_->Exists(Path(job_files::kStatus)));
}

absl::Status JobFolder::AddHistory(const v1::Job& job, absl::Time time,
                                   std::string_view text) const {
  // The refusal may quote the data, and the folder holds an earlier run's model, which people
  // share.
  if (IsRefusedResume(job)) {
    if (!text.ends_with(job.reason())) return absl::OkStatus();
    text = "failed: this job cannot resume the run";
  }
  const std::string stamp = absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
  return AppendToFile(*files_, Path(job_files::kHistory),
                      absl::StrCat(stamp, " ", checkpoint::RedactedEvent(job, text), "\n"));
}

absl::Status JobFolder::Finalize(const v1::Job& job) const {
  absl::Status status = PublishProfile();
  status.Update(DiscardStaged());
  status.Update(WriteStatus(job));
  return status;
}

absl::Status JobFolder::WriteStatus(const v1::Job& job) const {
  if (!IsRefusedResume(job)) {
    return ReplaceFile(*files_, Path(job_files::kStatus), ToJson(checkpoint::Redacted(job)));
  }
  // The earlier run stays as it was, so the folder of the attempt that prepared the data goes.
  if (job.workers().empty()) return absl::OkStatus();
  return files_->RemoveAll(job_files::AttemptDirectory(directory_, LastAttempt()));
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

absl::Status JobFolder::DiscardStaged() const {
  absl::Status status = checkpoint::RemoveLeftovers(*files_, directory_);
  for (int attempt = LastAttempt(); attempt > 0; --attempt) {
    for (const std::string_view name : {job_files::kCheckpoints, job_files::kWeights}) {
      status.Update(
          files_->RemoveAll(JoinPath(job_files::AttemptDirectory(directory_, attempt), name)));
    }
  }
  return status;
}

absl::Status JobFolder::PublishProfile() const {
  for (int attempt = 1, last = LastAttempt(); attempt <= last; ++attempt) {
    const std::string staged =
        JoinPath(job_files::AttemptDirectory(directory_, attempt), job_files::kProfile);
    if (files_->Exists(staged)) {
      GM_RETURN_IF_ERROR(files_->Rename(staged, Path(job_files::kProfile)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<RewindResult> JobFolder::Rewind(const v1::JobRecord& record) {
  if (record.job().has_plan() && !files_->Exists(record.train().data().directory())) {
    return RewindResult{.lacks_data = true};
  }
  RewindResult found;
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
  } else if (!record.job().has_plan() && files_->Exists(Path(job_files::kWeights))) {
    return BadInput("cannot resume: ", directory_,
                    " has a model, but no whole checkpoint to go on from");
  }
  GM_RETURN_IF_ERROR(CheckGetsAsFarAsModel(record, found.position));

  for (const v1::Checkpoint& damaged : own_damaged) {
    GM_RETURN_IF_ERROR(checkpoint::SetAside(*files_, damaged.directory()));
  }
  GM_RETURN_IF_ERROR(checkpoint::RemoveLeftovers(*files_, directory_));
  // This may fail, because a process of an old attempt may still be writing there.
  DiscardStaged().IgnoreError();
  records_.reset();
  events_.Rewind();
  if (source != directory_) GM_RETURN_IF_ERROR(CopyMetricsFrom(source));
  if (!files_->Exists(Path(job_files::kMetrics))) return found;
  GM_ASSIGN_OR_RETURN(found.records, CutMetrics(lines));
  GM_RETURN_IF_ERROR(SyncMetrics());
  return found;
}

absl::Status JobFolder::CheckGetsAsFarAsModel(const v1::JobRecord& record,
                                              const v1::Position& start) const {
  if (!files_->Exists(Path(job_files::kWeights))) return absl::OkStatus();
  const v1::JobSpec& spec = record.job().spec();
  int64_t steps = BatchSchedule(spec, record.train().data(), start).last_step();
  int64_t trained = 0;
  const v1::Job ended = checkpoint::ReadStatus(*files_, directory_);
  if (ended.state() == v1::Job::SUCCEEDED) {
    trained = ended.progress().last_step().step();
  } else if (const auto model = checkpoint::ReadModelManifest(*files_, directory_);
             model.ok() && model->data().train_rows() > 0 &&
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

absl::Status JobFolder::PublishModel(int attempt, const v1::JobSpec& spec) const {
  GM_RETURN_IF_ERROR(SyncMetrics());
  for (const std::string& name : checkpoint::ModelFiles(spec)) {
    const std::string staged = JoinPath(job_files::AttemptDirectory(directory_, attempt), name);
    if (!files_->Exists(staged) && files_->Exists(Path(name))) continue;
    GM_RETURN_IF_ERROR(files_->Rename(staged, Path(name)));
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
  GM_ASSIGN_OR_RETURN(v1::ReadJobFileResponse part, ReadPart(path, request.offset()));
  return std::move(*part.mutable_data());
}

absl::StatusOr<v1::ReadJobFileResponse> JobFolder::Read(
    const v1::ReadJobFileRequest& request) const {
  const std::string path = Path(request.name());
  if (request.name() == job_files::kMetrics && !files_->Exists(path)) {
    return v1::ReadJobFileResponse();
  }
  if (request.name() != job_files::kModelManifest || request.offset() < 0) {
    return ReadPart(path, request.offset());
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
  GM_ASSIGN_OR_RETURN(const auto file, files_->Open(path, FileSystem::Mode::kRead));
  GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  v1::ReadJobFileResponse part;
  part.set_size(size);
  std::string& data = *part.mutable_data();
  data.resize(std::clamp<int64_t>(size - offset, 0, kPartBytes));
  GM_ASSIGN_OR_RETURN(const int64_t count, file->ReadAt(offset, data));
  data.resize(count);
  return part;
}

absl::Status JobFolder::SyncMetrics() const {
  GM_ASSIGN_OR_RETURN(const auto metrics,
                      files_->Open(Path(job_files::kMetrics), FileSystem::Mode::kWrite));
  return metrics->Sync();
}

absl::StatusOr<int64_t> JobFolder::CutMetrics(int64_t lines) const {
  GM_ASSIGN_OR_RETURN(const auto file,
                      files_->Open(Path(job_files::kMetrics), FileSystem::Mode::kWrite));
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
  const std::string path = JoinPath(job_directory, job_files::kMetrics);
  if (!files_->Exists(path)) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const auto file, files_->Open(path, FileSystem::Mode::kRead));
  GM_ASSIGN_OR_RETURN(const auto text, file->Map());
  return WriteFile(*files_, Path(job_files::kMetrics), *text);
}

}  // namespace gradmesh::coordinator
