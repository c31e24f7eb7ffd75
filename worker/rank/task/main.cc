#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/gpu_id.h"
#include "common/base/status.h"
#include "common/storage/job_files.h"
#include "common/system/process/program.h"
#include "worker/comm/listen_interface.h"
#include "worker/comm/mpi/mpi_communicator.h"
#include "worker/comm/nccl_log.h"
#include "worker/lease/task_runner.h"
#include "worker/rank/device/gpu.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/task/rank_task.h"

namespace gradmesh::rank {
namespace {

// LLVM's OpenMP makes a file for each process at its first call, and removes it in an exit handler.
// No rank runs those, so the files would pile up. They only serve to find a second copy of OpenMP.
void RemoveOpenMpRegistration() {
  omp_get_dynamic();
  shm_unlink(absl::StrCat("/__KMP_REGISTERED_LIB_", getpid(), "_", getuid()).c_str());
}

// Sets the environment that CUDA and NCCL read when they start.
void ChooseGpus(const v1::Task& task) {
  std::vector<std::string> visible;
  for (const std::string& id : task.gpus()) visible.push_back(DriverUuid(id));
  // The rank's own GPU is then device 0 on every thread, and a rank on the CPU touches none.
  setenv("CUDA_VISIBLE_DEVICES", absl::StrJoin(visible, ",").c_str(), /*replace=*/1);
  // NCCL refuses two ranks on one physical GPU, unless each poses as a host of its own.
  if (!task.gpus().empty() && !IsWholeGpu(task.gpus(0))) {
    setenv("NCCL_HOSTID", task.gpus(0).c_str(), /*replace=*/1);
  }
}

// Keeps MPI and NCCL to the worker's interface, or to loopback for a job on one host.
void ChooseNetwork(const v1::Task& task) {
  const bool spans_hosts = !task.interface().empty();
  const std::string interface = spans_hosts ? task.interface() : "lo";
  setenv(comm::kListenInterface, interface.c_str(), /*replace=*/1);
  setenv("OMPI_MCA_btl_tcp_if_include", interface.c_str(), /*replace=*/1);
  // An administrator may give NCCL a faster network between hosts, which one host never needs.
  setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), /*replace=*/spans_hosts ? 0 : 1);
}

void FollowNcclLog(const v1::Task& task, int rank) {
  if (task.gpus().empty()) return;
  comm::NcclLog::Get().Start(job_files::NcclLog(task.log_directory(), rank),
                             job_files::RankLog(task.log_directory(), rank), std::cerr);
}

absl::Status HandleTask(Lease& lease, FileSystem& files, v1::Outcome& outcome) {
  ChooseGpus(lease.task());
  ChooseNetwork(lease.task());
  GM_ASSIGN_OR_RETURN(auto world, comm::StartMpi());
  FollowNcclLog(lease.task(), world->rank());
  // The warnings that explain a failure must be in the rank's log before the failure is reported.
  const absl::Cleanup copy_warnings = [] { comm::NcclLog::Get().CatchUp(); };
  // The communicator is leaked on failure, because its destructor would wait for a background
  // all-reduce that may never end.
  comm::Communicator* const kept = world.release();
  GM_ASSIGN_OR_RETURN(*outcome.mutable_trained(), RunRankTask(files, lease.task(), *kept, lease));
  delete kept;
  return absl::OkStatus();
}

absl::Status Run(const TaskFlags& flags) {
  GM_RETURN_IF_ERROR(RunLeasedTask(flags, {HandleTask, ExplainTorchException}));
  comm::StopMpi();
  return absl::OkStatus();
}

[[noreturn]] void Probe() {
  const absl::Status status = Guarded([] { return Gpu::Open().status(); });
  std::cout << status.message() << '\n';
  Exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
}

[[noreturn]] void Main(int argc, char** argv) {
  RemoveOpenMpRegistration();
  CLI::App app("One rank of a gradmesh job. Workers start it; it is not for use by hand.",
               "gradmesh-rank");
  app.require_subcommand(1);
  TaskFlags flags;
  AddRunCommand(app, flags);
  const CLI::App& probe =
      *app.add_subcommand("probe", "Say what keeps this program from using a GPU");
  StartProgram(app, argc, argv);
  if (probe.parsed()) Probe();
  EndProgram(app, Run(flags));
}

}  // namespace
}  // namespace gradmesh::rank

int main(int argc, char** argv) { gradmesh::rank::Main(argc, argv); }
