// The commands that submit, inspect and control jobs on a cluster.

#include <iostream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/cli/commands/commands.h"
#include "client/cli/display/listings.h"
#include "client/cli/display/reporting.h"
#include "client/cli/rpc/transfers.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "common/system/process/stop_signals.h"
#include "common/system/security/digest.h"

namespace gradmesh::cli {
namespace {

constexpr absl::Duration kLogInterval = absl::Milliseconds(200);

// Polls the job until `is_done` holds for it, and returns it. Prints new warnings meanwhile.
absl::StatusOr<v1::Job> Await(const Client& client, absl::StatusOr<v1::Job> job,
                              absl::FunctionRef<bool(const v1::Job&)> is_done) {
  GM_RETURN_IF_ERROR(job.status());
  std::set<std::string> shown(job->warnings().begin(), job->warnings().end());
  for (; job.ok() && !is_done(*job); job = client.PollJob(job->id())) {
    for (const std::string& warning : job->warnings()) {
      if (shown.insert(warning).second) std::cerr << "warning: " << Printable(warning) << '\n';
    }
    absl::SleepFor(absl::Milliseconds(50));
  }
  return job;
}

absl::StatusOr<LoadedJob> LoadSubmittedJob(const Client& client, const Arguments& arguments) {
  if (!arguments.job.path.empty()) return LoadJob(arguments.job);
  if (arguments.id == 0) return BadInput("give a job file, or --resume with the id of a job");
  GM_ASSIGN_OR_RETURN(v1::Job earlier, client.CallWithId(&Api::GetJob, arguments.id));
  if (!earlier.has_spec()) {
    return absl::PermissionDeniedError(
        absl::StrCat("job ", arguments.id, " is not shared with you"));
  }
  // Another owner's job spec is not trusted: it would choose which of this host's files are
  // uploaded, and who may read them.
  GM_ASSIGN_OR_RETURN(const v1::ClusterInfo cluster, client.Call(&Api::GetCluster));
  if (earlier.owner() != cluster.caller().name()) {
    return BadInput("job ", arguments.id, " belongs to ", earlier.owner(),
                    ", so give a job file of your own with --resume");
  }
  *earlier.mutable_spec()->mutable_shared_with() = earlier.shared_with();
  GM_ASSIGN_OR_RETURN(JobFile file,
                      JobFile::Parse(ToJson(earlier.spec()), absl::StrCat("job ", arguments.id)));
  return ChangeJob(std::move(file), arguments.job);
}

absl::Status AddLabels(const std::vector<std::string>& given,
                       google::protobuf::Map<std::string, std::string>& labels) {
  for (const std::string& label : given) {
    if (!IsUtf8(label)) return BadInput("the label ", Quoted(label), " is not UTF-8");
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(label, absl::MaxSplits('=', 1));
    labels[parts.first] = parts.second;
  }
  return absl::OkStatus();
}

absl::Status FollowToEnd(const Client& client, int64_t id) {
  CatchStopSignals();
  GM_ASSIGN_OR_RETURN(
      const v1::Job job, Follow(client, id, [&] {
        if (!AwaitStopSignal(absl::ZeroDuration())) return absl::OkStatus();
        return absl::CancelledError(absl::StrCat(
            "stopped waiting, but the job continues; to end it, run: gradmesh cancel ", id));
      }));
  return PrintEnding(job, job.directory());
}

int64_t NewestCheckpoint(const v1::Job& job) {
  return job.checkpoints().empty() ? 0 : job.checkpoints().rbegin()->step();
}

// Prints the complete lines of `text` and removes them, which leaves any unfinished last line.
void PrintLines(std::string& text) {
  const size_t end = text.rfind('\n') + 1;
  for (const std::string_view line :
       absl::StrSplit(std::string_view(text).substr(0, end), '\n', absl::SkipEmpty())) {
    std::cout << Printable(line) << '\n';
  }
  std::cout.flush();
  text.erase(0, end);
}

}  // namespace

absl::Status Submit(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadSubmittedJob(client, arguments));
  v1::SubmitJobRequest request;
  *request.mutable_spec() = loaded.resolved;
  GM_RETURN_IF_ERROR(AddLabels(arguments.labels, *request.mutable_spec()->mutable_labels()));
  request.set_resume_job(arguments.id);
  request.set_request_id(arguments.request_id.empty() ? RandomHex(16)
                                                      : Printable(arguments.request_id));
  GM_RETURN_IF_ERROR(loaded.file.Locate(UploadFiles(client, arguments.upload, request)));
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, client.CallWithRetries(&Api::SubmitJob, request));
  std::cout << submitted.id() << '\n' << std::flush;
  return arguments.wait ? loaded.file.Locate(FollowToEnd(client, submitted.id()))
                        : absl::OkStatus();
}

absl::Status Wait(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  // This call makes a wrong address fail at once; the watch would take it for a restart and retry.
  GM_RETURN_IF_ERROR(client.CallWithId(&Api::GetJob, arguments.id).status());
  absl::Status ending = FollowToEnd(client, arguments.id);
  return FieldOf(ending).empty() ? ending : Annotate(FieldOf(ending), ending);
}

absl::Status Status(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  return Print(client.CallWithId(&Api::GetJob, arguments.id), arguments.json, FormatJob);
}

absl::Status Jobs(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  v1::ListJobsRequest request;
  request.set_owner(Printable(arguments.owner));
  GM_RETURN_IF_ERROR(AddLabels(arguments.labels, *request.mutable_labels()));
  for (const std::string& name : arguments.states) {
    v1::Job::State state = {};
    if (!v1::Job::State_Parse(absl::AsciiStrToUpper(name), &state)) {
      return BadInput("there is no state ", Quoted(name), "; ",
                      Suggest(name, {"queued", "preparing", "running", "paused", "succeeded",
                                     "failed", "cancelled"}));
    }
    request.add_states(state);
  }
  return Print(client.List(&Api::ListJobs, request), arguments.json, FormatJobs);
}

absl::Status Logs(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  v1::ReadLogRequest request;
  request.set_id(arguments.id);
  if (arguments.rank) request.set_rank(*arguments.rank);
  std::string text;
  for (absl::StatusOr<v1::ReadLogResponse> part = client.Call(&Api::ReadLog, request);;
       part = client.CallWithRetries(&Api::ReadLog, request)) {
    GM_RETURN_IF_ERROR(part.status());
    if (request.attempt() == 0) request.set_attempt(part->latest_attempt());
    request.set_offset(request.offset() + std::ssize(part->text()));
    PrintLines(text += part->text());
    if (!std::cout) return absl::OkStatus();  // The end of the program reports the failed write.
    if (!part->text().empty()) continue;
    if (arguments.follow && request.has_rank() && request.attempt() < part->latest_attempt()) {
      PrintLines(text += '\n');
      request.set_attempt(request.attempt() + 1);
      request.set_offset(0);
    } else if (!arguments.follow || part->job_has_ended()) {
      PrintLines(text += '\n');
      return absl::OkStatus();
    } else {
      absl::SleepFor(kLogInterval);
    }
  }
}

absl::Status Download(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  GM_ASSIGN_OR_RETURN(const v1::Job job, client.CallWithId(&Api::GetJob, arguments.id));
  const std::string directory =
      arguments.out.empty() ? absl::StrCat("job-", job.id()) : arguments.out;
  CatchStopSignals();
  GM_RETURN_IF_ERROR(DownloadModel(client, job, directory));
  return PrintEnding(job, directory);
}

absl::Status Cancel(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  GM_RETURN_IF_ERROR(client.CallWithId(&Api::CancelJob, arguments.id).status());
  std::cout << "job " << arguments.id << " is cancelled\n";
  return absl::OkStatus();
}

absl::Status Pause(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  GM_ASSIGN_OR_RETURN(const v1::Job job,
                      Await(client, client.CallWithId(&Api::PauseJob, arguments.id),
                            [](const v1::Job& now) { return now.state() != v1::Job::RUNNING; }));
  std::cout << "job " << job.id() << " is " << StateName(job.state()) << " at step "
            << NewestCheckpoint(job) << '\n';
  return absl::OkStatus();
}

absl::Status Resume(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  GM_ASSIGN_OR_RETURN(const v1::Job job, client.CallWithId(&Api::ResumeJob, arguments.id));
  std::cout << "job " << job.id() << " is " << StateName(job.state()) << '\n';
  return absl::OkStatus();
}

absl::Status Checkpoint(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  GM_ASSIGN_OR_RETURN(const v1::Job asked, client.CallWithId(&Api::CheckpointJob, arguments.id));
  const auto is_saved = [&](const v1::Job& job) {
    return NewestCheckpoint(job) > asked.progress().last_step().step();
  };
  GM_ASSIGN_OR_RETURN(const v1::Job job, Await(client, asked, [&](const v1::Job& now) {
                        return is_saved(now) || now.state() != v1::Job::RUNNING ||
                               now.restarts() != asked.restarts();
                      }));
  if (!is_saved(job) && (job.state() != v1::Job::SUCCEEDED || job.checkpoints().empty())) {
    return absl::AbortedError(
        absl::StrCat("job ", job.id(), " stopped before it had saved a checkpoint"));
  }
  std::cout << "checkpoint: " << Printable(job.checkpoints().rbegin()->directory()) << '\n';
  return absl::OkStatus();
}

absl::Status Share(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  v1::ShareJobRequest request;
  request.set_id(arguments.id);
  for (const std::string& name : arguments.names) request.add_shared_with(Printable(name));
  GM_ASSIGN_OR_RETURN(const v1::Job job, client.Call(&Api::ShareJob, request));
  std::cout << "job " << job.id() << " is shared with "
            << (job.shared_with().empty() ? "nobody"
                                          : Printable(absl::StrJoin(job.shared_with(), ", ")))
            << '\n';
  return absl::OkStatus();
}

absl::Status Delete(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  GM_RETURN_IF_ERROR(client.CallWithId(&Api::DeleteJob, arguments.id).status());
  std::cout << "job " << arguments.id << " is deleted\n";
  return absl::OkStatus();
}

}  // namespace gradmesh::cli
