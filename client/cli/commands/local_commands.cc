// `gradmesh run` and `gradmesh check`. Both start a private cluster on this host and submit the job
// to it, so a local job takes the same path as one on a shared cluster.

#include <iostream>

#include "client/cli/commands/commands.h"
#include "client/cli/display/listings.h"
#include "client/cli/display/reporting.h"
#include "client/cli/local/local_cluster.h"
#include "client/cli/local/run_directory.h"
#include "common/job/failure.h"
#include "common/system/process/stop_signals.h"

namespace gradmesh::cli {
namespace {

// Returns an error once `run` should stop waiting for its job. The first Ctrl-C pauses the job,
// which saves a checkpoint, and the second does not wait for that.
absl::Status InterruptionOfRun(const LocalCluster& cluster, const Client& client, int64_t id,
                               bool& is_stopping) {
  GM_RETURN_IF_ERROR(cluster.CheckDaemons());
  if (StopSignalCount() == 0) return absl::OkStatus();
  const absl::StatusOr<v1::Job> job = std::exchange(is_stopping, true)
                                          ? client.CallWithId(&Api::GetJob, id)
                                          : client.CallWithId(&Api::PauseJob, id);
  if (!job.ok() || (job->state() != v1::Job::PAUSED && StopSignalCount() < 2)) {
    return absl::OkStatus();
  }
  if (job->checkpoints().empty()) return absl::CancelledError("interrupted");
  return absl::CancelledError(
      absl::StrCat("interrupted; with --resume, the same command goes on from step ",
                   job->checkpoints().rbegin()->step()));
}

absl::StatusOr<v1::Job> SubmitHere(const Client& client, const LoadedJob& loaded, bool check_only) {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = loaded.resolved;
  request.set_check_only(check_only);
  return client.Call(&Api::SubmitJob, request);
}

}  // namespace

absl::Status Run(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadJob(arguments.job));
  CatchStopSignals();
  GM_ASSIGN_OR_RETURN(const auto directory,
                      RunDirectory::Claim(arguments.out, loaded.resolved, arguments.resume));
  GM_ASSIGN_OR_RETURN(const auto cluster,
                      LocalCluster::Start(loaded.resolved.resources().ranks(), directory->path()));
  const Client client(Endpoint{cluster->address()});
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, SubmitHere(client, loaded, /*check_only=*/false));
  bool is_stopping = false;
  const absl::StatusOr<v1::Job> job = Follow(
      client, submitted.id(),
      [&] { return InterruptionOfRun(*cluster, client, submitted.id(), is_stopping); },
      arguments.json);
  if (!job.ok()) {
    client.CallWithId(&Api::CancelJob, submitted.id()).IgnoreError();
    return job.status();
  }
  if (!job->failure().bad_input()) directory->Keep();
  if (arguments.json && job->state() == v1::Job::SUCCEEDED) return absl::OkStatus();
  return loaded.file.Locate(PrintEnding(*job, directory->path()));
}

absl::Status Check(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadJob(arguments.job));
  if (arguments.print_spec) {
    std::cout << ToJson(loaded.resolved);
    return absl::OkStatus();
  }
  CatchStopSignals();
  GM_ASSIGN_OR_RETURN(const auto cluster, LocalCluster::Start(/*slots=*/1, /*job_directory=*/""));
  const Client client(Endpoint{cluster->address()});
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, SubmitHere(client, loaded, /*check_only=*/true));
  const absl::StatusOr<v1::Job> job =
      Follow(client, submitted.id(), [&] { return cluster->Interruption(); });
  if (job.ok() && job->has_failure()) return loaded.file.Locate(FromFailure(job->failure()));
  return Print(job, arguments.json, FormatSummary);
}

}  // namespace gradmesh::cli
