#include "worker/lease/task_runner.h"

#include <fcntl.h>
#include <unistd.h>

#include <exception>
#include <memory>

#include "absl/log/absl_log.h"
#include "common/job/failure.h"
#include "common/job/job_file_system.h"
#include "common/storage/job_files.h"
#include "common/system/process/host.h"

namespace gradmesh {
namespace {

void SendOutputTo(const std::string& path) {
  const int log = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (log < 0) return;
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  close(log);
}

v1::Outcome::Blame BlameFor(const absl::Status& status, const v1::Task& task) {
  if (IsJobsOwnFault(status)) return v1::Outcome::JOB;
  // A lasting outage of other storage, such as that of the job's data, ends the job in the end.
  if (IsOutage(status) && IsOutage(CheckMarkers(AnyFileSystem(), MarkersOf(task.access())))) {
    return v1::Outcome::STORAGE;
  }
  if (IsDamagedPreparedData(status)) return v1::Outcome::PREPARED_DATA;
  if (IsDamagedCheckpoint(status)) return v1::Outcome::CHECKPOINT;
  return absl::IsAborted(status) ? v1::Outcome::EXCHANGE : v1::Outcome::HOST;
}

[[noreturn]] void Fail(Lease& lease, v1::Outcome& outcome, const absl::Status& status) {
  *outcome.mutable_failure() = ToFailure(status);
  outcome.set_blame(BlameFor(status, lease.task()));
  ABSL_LOG(INFO) << "failed: " << Describe(outcome.failure());
  lease.Finish(outcome);
  _exit(EXIT_FAILURE);
}

}  // namespace

void AddRunCommand(CLI::App& app, TaskFlags& flags) {
  CLI::App& run = *app.add_subcommand("run", "Do a worker's task");
  run.add_option("--worker", flags.worker, "The address of the worker's lease service")->required();
  run.add_option("--job", flags.job)->required();
  run.add_option("--attempt", flags.attempt)->required();
  run.add_option("--rank", flags.rank)->required();
}

absl::Status RunLeasedTask(const TaskFlags& flags, const TaskHandler& handler) {
  // These are static so that the handler of std::terminate can reach them.
  static std::unique_ptr<Lease> lease;
  static v1::Outcome outcome;
  static const auto explain = handler.explain_exception;
  v1::AttemptId attempt;
  attempt.set_job(flags.job);
  attempt.set_number(flags.attempt);
  GM_ASSIGN_OR_RETURN(lease, Lease::Acquire(flags.worker, attempt, flags.rank));
  SendOutputTo(job_files::RankLog(lease->task().log_directory(), flags.rank));
  ABSL_LOG(INFO) << "rank " << flags.rank << " of job " << flags.job << " is process " << getpid()
                 << " on " << HostName() << ", and logs to attempts/" << flags.attempt;
  outcome.set_rank(flags.rank);
  // After a fault on a GPU, even freeing a tensor throws.
  std::set_terminate([] {
    if (!std::current_exception()) std::abort();
    Fail(*lease, outcome, explain());
  });

  absl::Status status;
  try {
    const std::unique_ptr<FileSystem> files =
        JobFileSystem(AnyFileSystem(), lease->task().access());
    status = handler.work(*lease, *files, outcome);
  } catch (const std::exception&) {
    status = explain();
  }
  if (!status.ok()) Fail(*lease, outcome, status);
  ABSL_LOG(INFO) << "finished";
  lease->Finish(outcome);
  return absl::OkStatus();
}

}  // namespace gradmesh
