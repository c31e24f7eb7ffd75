#include "client/cli/commands.h"

#include <iostream>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/cli/client.h"
#include "client/cli/listings.h"
#include "client/cli/local_cluster.h"
#include "client/cli/progress.h"
#include "client/cli/run_directory.h"
#include "common/job/failure.h"
#include "common/job/reflection.h"
#include "common/process/host.h"
#include "common/storage/job_files.h"

namespace gradmesh::cli {
namespace {

constexpr absl::Duration kLongestRestart = absl::Minutes(1);

absl::StatusOr<v1::Job> Follow(const Client& client, int64_t id,
                               absl::FunctionRef<absl::Status()> interruption) {
  ProgressDisplay display;
  absl::Time last_heard = absl::Now();

  while (true) {
    bool was_shown = false;
    absl::StatusOr<v1::Job> job = client.Watch(
        id,
        [&](const v1::Job& news) {
          was_shown = true;
          display.Show(news);
        },
        interruption);
    if (was_shown) last_heard = absl::Now();
    // The job trains on while its coordinator restarts.
    if (!absl::IsUnavailable(job.status()) || absl::Now() - last_heard > kLongestRestart)
      return job;
    absl::SleepFor(absl::Milliseconds(200));
    GM_RETURN_IF_ERROR(interruption());
  }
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
                      RunDirectory::Claim(arguments.out, loaded.resolved.name()));
  GM_ASSIGN_OR_RETURN(const auto cluster,
                      LocalCluster::Start(loaded.resolved.resources().ranks(), directory->path()));
  const Client client(cluster->address());
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, client.Submit(loaded.resolved));
  const absl::StatusOr<v1::Job> job =
      Follow(client, submitted.id(), [&] { return cluster->Interruption(); });
  if (!job.ok()) {
    client.Cancel(submitted.id()).IgnoreError();
    return job.status();
  }
  if (!job->failure().bad_input()) directory->Keep();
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
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadJob(arguments.job));
  const Client client(arguments.coordinator);
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, client.Submit(loaded.resolved));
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

absl::Status Workers(const Arguments& arguments) {
  return Print(Client(arguments.coordinator).Workers(), arguments.json, FormatWorkers);
}

}  // namespace gradmesh::cli
