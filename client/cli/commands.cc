#include "client/cli/commands.h"

#include <iostream>

#include <set>
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/cli/client.h"
#include "client/cli/listings.h"
#include "client/cli/local_cluster.h"
#include "client/cli/progress.h"
#include "client/cli/run_directory.h"
#include "common/job/failure.h"
#include "common/job/reflection.h"
#include "common/job/state.h"
#include "common/process/host.h"
#include "common/storage/job_files.h"

namespace gradmesh::cli {
namespace {

constexpr absl::Duration kLongestRestart = absl::Minutes(1);

absl::StatusOr<v1::Job> Follow(const Client& client, int64_t id,
                               absl::FunctionRef<absl::Status()> interruption,
                               bool as_json = false) {
  ProgressDisplay display;
  absl::Time last_heard = absl::Now();

  while (true) {
    bool was_shown = false;
    absl::StatusOr<v1::Job> job = client.Watch(
        id,
        [&](const v1::Job& news) {
          was_shown = true;
          if (as_json) {
            std::cout << ToJson(news, /*on_one_line=*/true) << std::flush;
          } else {
            display.Show(news);
          }
        },
        interruption);
    if (was_shown) last_heard = absl::Now();
    // The job trains on while its coordinator restarts.
    if (!absl::IsUnavailable(job.status()) || absl::Now() - last_heard > kLongestRestart) {
      return job;
    }
    absl::SleepFor(absl::Milliseconds(200));
    GM_RETURN_IF_ERROR(interruption());
  }
}

// At the first Ctrl-C the job saves a checkpoint and stops, and at the second it ends at once.
absl::Status InterruptionOfRun(const LocalCluster& cluster, const Client& client, int64_t id,
                               bool& is_stopping) {
  GM_RETURN_IF_ERROR(cluster.CheckDaemons());
  if (StopSignalCount() == 0) return absl::OkStatus();
  const absl::StatusOr<v1::Job> job =
      std::exchange(is_stopping, true) ? client.Get(id) : client.Pause(id);
  if (!job.ok() || (job->state() != v1::Job::PAUSED && StopSignalCount() < 2)) {
    return absl::OkStatus();
  }
  if (job->checkpoints().empty()) return absl::CancelledError("interrupted");
  return absl::CancelledError(
      absl::StrCat("interrupted; with --resume, the same command goes on from step ",
                   job->checkpoints().rbegin()->step()));
}

// Returns the job once `is_done` holds for it.
absl::StatusOr<v1::Job> Await(const Client& client, absl::StatusOr<v1::Job> job,
                              absl::FunctionRef<bool(const v1::Job&)> is_done) {
  GM_RETURN_IF_ERROR(job.status());
  std::set<std::string> shown(job->warnings().begin(), job->warnings().end());
  for (; job.ok() && !is_done(*job); job = client.Get(job->id())) {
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
  GM_ASSIGN_OR_RETURN(const v1::Job earlier, client.Get(arguments.id));
  GM_ASSIGN_OR_RETURN(JobFile file,
                      JobFile::Parse(ToJson(earlier.spec()), absl::StrCat("job ", arguments.id)));
  return ChangeJob(std::move(file), arguments.job);
}

int64_t NewestCheckpoint(const v1::Job& job) {
  return job.checkpoints().empty() ? 0 : job.checkpoints().rbegin()->step();
}

absl::Status PrintEnding(const v1::Job& job, const JobFile& file, std::string_view directory) {
  if (job.has_failure()) return file.Locate(FromFailure(job.failure()));
  if (job.state() != v1::Job::SUCCEEDED) return absl::CancelledError("the job was cancelled");
  if (!job.progress().evaluations().empty()) {
    std::cout << "evaluation: " << FormatEvaluation(*job.progress().evaluations().rbegin()) << '\n';
  }
  std::cout << "model: " << Printable(JoinPath(directory, job_files::kWeights)) << '\n';
  return absl::OkStatus();
}

template <typename Message>
absl::Status Print(const absl::StatusOr<Message>& answer, bool json,
                   std::string (*format)(const Message&)) {
  if (answer.ok()) std::cout << (json ? ToJson(*answer) : format(*answer));
  return answer.status();
}

}  // namespace

absl::Status Run(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadJob(arguments.job));
  CatchStopSignals();
  GM_ASSIGN_OR_RETURN(const auto directory,
                      RunDirectory::Claim(arguments.out, loaded.resolved, arguments.resume));
  GM_ASSIGN_OR_RETURN(const auto cluster,
                      LocalCluster::Start(loaded.resolved.resources().ranks(), directory->path()));
  const Client client(cluster->address());
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, client.Submit(loaded.resolved));
  bool is_stopping = false;
  const absl::StatusOr<v1::Job> job = Follow(
      client, submitted.id(),
      [&] { return InterruptionOfRun(*cluster, client, submitted.id(), is_stopping); },
      arguments.json);
  if (!job.ok()) {
    client.Cancel(submitted.id()).IgnoreError();
    return job.status();
  }
  if (!job->failure().bad_input()) directory->Keep();
  if (arguments.json && job->state() == v1::Job::SUCCEEDED) return absl::OkStatus();
  return PrintEnding(*job, loaded.file, directory->path());
}

absl::Status Check(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadJob(arguments.job));
  if (arguments.print_spec) {
    std::cout << ToJson(loaded.resolved);
    return absl::OkStatus();
  }
  CatchStopSignals();
  GM_ASSIGN_OR_RETURN(const auto cluster, LocalCluster::Start(/*slots=*/1, /*job_directory=*/""));
  const Client client(cluster->address());
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, client.Submit(loaded.resolved, /*check_only=*/true));
  const absl::StatusOr<v1::Job> job =
      Follow(client, submitted.id(), [&] { return cluster->Interruption(); });
  if (job.ok() && job->has_failure()) return loaded.file.Locate(FromFailure(job->failure()));
  return Print(job, arguments.json, FormatSummary);
}

absl::Status Submit(const Arguments& arguments) {
  const Client client(arguments.coordinator);
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadSubmittedJob(client, arguments));
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, client.Submit(loaded.resolved, /*check_only=*/false,
                                                             /*resume_job=*/arguments.id));
  std::cout << submitted.id() << '\n' << std::flush;
  if (!arguments.wait) return absl::OkStatus();

  CatchStopSignals();
  GM_ASSIGN_OR_RETURN(const v1::Job job, Follow(client, submitted.id(), [&] {
                        if (!AwaitStopSignal(absl::ZeroDuration())) return absl::OkStatus();
                        return absl::CancelledError(absl::StrCat(
                            "the job goes on; to end it, run: gradmesh cancel ", submitted.id()));
                      }));
  return PrintEnding(job, loaded.file, job.directory());
}

absl::Status Status(const Arguments& arguments) {
  return Print(Client(arguments.coordinator).Get(arguments.id), arguments.json, FormatJob);
}

absl::Status Jobs(const Arguments& arguments) {
  return Print(Client(arguments.coordinator).Jobs(), arguments.json, FormatJobs);
}

absl::Status Logs(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const std::string text,
                      Client(arguments.coordinator).Log(arguments.id, arguments.rank));
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    std::cout << Printable(line) << '\n';
  }
  return absl::OkStatus();
}

absl::Status Cancel(const Arguments& arguments) {
  GM_RETURN_IF_ERROR(Client(arguments.coordinator).Cancel(arguments.id).status());
  std::cout << "job " << arguments.id << " is cancelled\n";
  return absl::OkStatus();
}

absl::Status Pause(const Arguments& arguments) {
  const Client client(arguments.coordinator);
  GM_ASSIGN_OR_RETURN(const v1::Job job,
                      Await(client, client.Pause(arguments.id),
                            [](const v1::Job& now) { return now.state() != v1::Job::RUNNING; }));
  std::cout << "job " << job.id() << " is " << StateName(job.state()) << " at step "
            << NewestCheckpoint(job) << '\n';
  return absl::OkStatus();
}

absl::Status Resume(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const v1::Job job, Client(arguments.coordinator).Resume(arguments.id));
  std::cout << "job " << job.id() << " is " << StateName(job.state()) << '\n';
  return absl::OkStatus();
}

absl::Status Checkpoint(const Arguments& arguments) {
  const Client client(arguments.coordinator);
  GM_ASSIGN_OR_RETURN(const v1::Job asked, client.Checkpoint(arguments.id));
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

absl::Status Workers(const Arguments& arguments) {
  return Print(Client(arguments.coordinator).Workers(), arguments.json, FormatWorkers);
}

}  // namespace gradmesh::cli
