// `gradmesh run` and `gradmesh check`. Both start a private cluster on this host and submit the job
// to it, so a local job takes the same path as one on a shared cluster.

#include <iostream>

#include "absl/time/clock.h"
#include "client/cli/commands/commands.h"
#include "client/cli/display/listings.h"
#include "client/cli/display/reporting.h"
#include "client/cli/display/streams.h"
#include "client/cli/local/buckets.h"
#include "client/cli/local/local_cluster.h"
#include "client/cli/local/run_directory.h"
#include "common/job/failure.h"
#include "common/system/process/stop_signals.h"

namespace gradmesh::cli {
namespace {

// How long an interrupted run waits for storage that is away, in the hope of saving there.
constexpr absl::Duration kLongestWaitToSave = absl::Seconds(5);

// Decides when `run` stops waiting for its job, and tells the user while the folder is away.
class RunWatch {
 public:
  RunWatch(const LocalCluster& cluster, const RunDirectory& directory, const Client& client,
           int64_t id, bool as_json)
      : cluster_(cluster), directory_(directory), client_(client), id_(id), as_json_(as_json) {}

  // Returns an error once the run should stop. The first Ctrl-C pauses the job, which saves a
  // checkpoint, and the second does not wait for that.
  absl::Status Interruption() {
    GM_RETURN_IF_ERROR(cluster_.CheckDaemons());
    absl::Status health = directory_.Health();
    if (absl::IsAborted(health)) return health;
    if (was_away_ != !health.ok()) Announce(health);
    if (StopSignalCount() == 0) return absl::OkStatus();
    if (health.ok() || !is_stopping_) give_up_time_ = absl::Now() + kLongestWaitToSave;
    const absl::StatusOr<v1::Job> job = std::exchange(is_stopping_, true)
                                            ? client_.CallWithId(&Api::GetJob, id_)
                                            : client_.CallWithId(&Api::PauseJob, id_);
    const bool waits = StopSignalCount() < 2 && absl::Now() < give_up_time_;
    if (!job.ok() || (job->state() != v1::Job::PAUSED && waits)) return absl::OkStatus();
    if (job->checkpoints().empty()) return absl::CancelledError("interrupted");
    return absl::CancelledError(
        absl::StrCat("interrupted; with --resume, the same command goes on from step ",
                     job->checkpoints().rbegin()->step()));
  }

 private:
  void Announce(const absl::Status& health) {
    was_away_ = !health.ok();
    Warn(client_, id_,
         was_away_ ? absl::StrCat(health.message(), "; the run waits for it. If you interrupt ",
                                  "the run, --resume goes on from its last checkpoint")
                   : absl::StrCat("the storage at ", directory_.path(), " is available again"),
         as_json_);
  }

  const LocalCluster& cluster_;
  const RunDirectory& directory_;
  const Client& client_;
  const int64_t id_;
  const bool as_json_;
  bool was_away_ = false;
  bool is_stopping_ = false;
  absl::Time give_up_time_;
};

absl::StatusOr<v1::Job> SubmitHere(const Client& client, const LoadedJob& loaded, bool check_only) {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = loaded.resolved;
  request.set_check_only(check_only);
  return client.Call(&Api::SubmitJob, request);
}

}  // namespace

absl::Status Run(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadJob(arguments.job));
  v1::JobSpec needed = loaded.resolved;
  // A checkpoint takes the place of the initial weights.
  if (arguments.resume) needed.mutable_model()->clear_weights();
  GM_RETURN_IF_ERROR(loaded.file.Locate(CheckBucketsOf(needed)));
  CatchStopSignals();
  GM_ASSIGN_OR_RETURN(const auto directory,
                      RunDirectory::Claim(arguments.out, loaded.resolved, arguments.resume));
  GM_ASSIGN_OR_RETURN(const auto cluster,
                      LocalCluster::Start(loaded.resolved.resources().ranks(), directory->path()));
  const Client client(Endpoint{cluster->address()});
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, SubmitHere(client, loaded, /*check_only=*/false));
  RunWatch watch(*cluster, *directory, client, submitted.id(), arguments.json);
  const absl::StatusOr<v1::Job> job =
      Follow(client, submitted.id(), [&] { return watch.Interruption(); }, arguments.json);
  if (!job.ok()) {
    client.CallWithId(&Api::CancelJob, submitted.id()).IgnoreError();
    if (!absl::IsCancelled(job.status())) directory->Keep();
    DiscardUnreadOutput();
    return job.status();
  }
  if (!job->failure().bad_input()) directory->Keep();
  const bool is_reported = arguments.json && job->state() == v1::Job::SUCCEEDED;
  absl::Status ending =
      is_reported ? absl::OkStatus() : loaded.file.Locate(PrintEnding(*job, directory->path()));
  DiscardUnreadOutput();
  return ending;
}

absl::Status Check(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadJob(arguments.job));
  if (arguments.print_spec) {
    std::cout << ToJson(loaded.resolved);
    return absl::OkStatus();
  }
  GM_RETURN_IF_ERROR(loaded.file.Locate(CheckBucketsOf(loaded.resolved)));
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
