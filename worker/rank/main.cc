#include <fcntl.h>
#include <unistd.h>

#include <iostream>
#include "absl/log/absl_log.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/job/failure.h"
#include "common/job/job_file_system.h"
#include "common/process/host.h"
#include "common/process/program.h"
#include "common/storage/job_files.h"
#include "worker/comm/mpi/mpi_communicator.h"
#include "worker/data/survey.h"
#include "worker/rank/checkpoint/state.h"
#include "worker/rank/device/gpu.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/lease.h"
#include "worker/rank/tasks.h"

namespace gradmesh::rank {
namespace {

void SendOutputTo(const std::string& path) {
  const int log = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (log < 0) return;
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  close(log);
}

void SetEnvironment(const v1::Task& task) {
  // Its own GPU is then device 0 on every thread, and a rank on the CPU touches none.
  setenv("CUDA_VISIBLE_DEVICES", absl::StrJoin(task.gpus(), ",").c_str(), /*replace=*/1);
  const std::string interface = task.interface().empty() ? "lo" : task.interface();
  setenv("OMPI_MCA_btl_tcp_if_include", interface.c_str(), /*replace=*/1);
  setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), /*replace=*/0);
}

absl::Status RunTask(Lease& lease, v1::Outcome& outcome) {
  const v1::Task& task = lease.task();
  const std::unique_ptr<FileSystem> files = JobFileSystem(LocalFileSystem(), task.access());
  if (task.has_prepare()) {
    GM_ASSIGN_OR_RETURN(
        *outcome.mutable_prepared(),
        Prepare(*files, task, [&](const v1::Reading& reading) { lease.Report(reading); }));
    return absl::OkStatus();
  }
  GM_ASSIGN_OR_RETURN(auto world, comm::StartMpi());
  // After a failure, a sum in the background may wait for ever, and so would the destructor.
  comm::Communicator* const kept = world.release();
  GM_ASSIGN_OR_RETURN(*outcome.mutable_trained(), Train(*files, task, *kept, lease));
  delete kept;
  return absl::OkStatus();
}

v1::Outcome::Blame BlameFor(const absl::Status& status) {
  if (IsJobsOwnFault(status)) return v1::Outcome::JOB;
  if (IsDamagedCheckpoint(status)) return v1::Outcome::CHECKPOINT;
  return absl::IsAborted(status) ? v1::Outcome::EXCHANGE : v1::Outcome::HOST;
}

[[noreturn]] void End(Lease& lease, v1::Outcome& outcome, const absl::Status& status) {
  if (!status.ok()) {
    *outcome.mutable_failure() = ToFailure(status);
    outcome.set_blame(BlameFor(status));
  }
  ABSL_LOG(INFO) << (status.ok() ? "finished" : "failed: " + Describe(outcome.failure()));
  lease.Finish(outcome);
  if (outcome.has_trained()) comm::StopMpi();
  // Unloading LibTorch and gRPC takes time and serves nothing.
  _exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
}

int Probe() {
  const absl::Status status = Guarded([] { return Gpu::Open().status(); });
  std::cout << status.message() << '\n';
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

absl::Status SurveyData(const std::string& folder, const std::string& label) {
  FileSystem& files = LocalFileSystem();
  GM_ASSIGN_OR_RETURN(const std::string bytes,
                      ReadFile(files, JoinPath(folder, "data"), INT32_MAX));
  v1::DataSpec spec;
  if (!spec.ParseFromString(bytes)) return BadInput(folder, " holds no DataSpec");
  const absl::StatusOr<v1::DataSurvey> found = data::Survey(files, spec, label);
  v1::DataSurvey survey = found.value_or(v1::DataSurvey());
  survey.set_error(Printable(found.status().message()));
  return WriteFile(files, JoinPath(folder, "survey"), survey.SerializeAsString());
}

absl::Status Run(const std::string& worker, const v1::AttemptId& attempt, int rank) {
  static std::unique_ptr<Lease> lease;
  static v1::Outcome outcome;
  GM_ASSIGN_OR_RETURN(lease, Lease::Acquire(worker, attempt, rank));
  SetEnvironment(lease->task());
  SendOutputTo(job_files::RankLog(lease->task().directory(), rank));
  ABSL_LOG(INFO) << "rank " << rank << " of job " << attempt.job() << ", attempt "
                 << attempt.number() << ", is process " << getpid() << " on " << HostName();
  outcome.set_rank(rank);
  // After a fault on a GPU, even freeing a tensor throws.
  std::set_terminate([] {
    if (!std::current_exception()) std::abort();
    End(*lease, outcome, Guarded([]() -> absl::Status { throw; }));
  });
  End(*lease, outcome, Guarded([&] { return RunTask(*lease, outcome); }));
}

}  // namespace
}  // namespace gradmesh::rank

int main(int argc, char** argv) {
  CLI::App app("One rank of a gradmesh job. Workers start it; it is not for use by hand.",
               "gradmesh-rank");
  std::string worker;
  int64_t job = 0;
  int number = 0;
  int rank = 0;
  CLI::App& probe = *app.add_subcommand("probe", "Say what keeps this program from using a GPU");
  CLI::App& run = *app.add_subcommand("run", "Do a worker's task");
  CLI::App& survey = *app.add_subcommand("survey", "Look at data for gradmesh new");
  app.require_subcommand(1);
  std::string folder;
  std::string label;
  survey.add_option("--folder", folder, "With the DataSpec `data`; gets the DataSurvey `survey`");
  survey.add_option("--label", label);
  run.add_option("--worker", worker, "The address of the worker's lease service")->required();
  run.add_option("--job", job)->required();
  run.add_option("--attempt", number)->required();
  run.add_option("--rank", rank)->required();
  if (const std::optional<int> status = gradmesh::StartProgram(app, argc, argv)) return *status;
  if (probe.parsed()) return gradmesh::rank::Probe();
  if (survey.parsed()) {
    return gradmesh::FinishProgram(app, gradmesh::rank::SurveyData(folder, label));
  }

  gradmesh::v1::AttemptId attempt;
  attempt.set_job(job);
  attempt.set_number(number);
  return gradmesh::FinishProgram(app, gradmesh::rank::Run(worker, attempt, rank));
}
