#include "worker/daemon/launch.h"

#include "absl/strings/str_cat.h"
#include "common/storage/job_files.h"

namespace gradmesh::worker {

Command Launcher::CommandFor(const v1::Assignment& assignment) const {
  const v1::Task& task = assignment.task();
  Command command = {.output = job_files::LauncherLog(task.directory())};
  const auto add = [&](std::initializer_list<std::string> words) {
    command.arguments.insert(command.arguments.end(), words);
  };
  const auto add_rank = [&](int rank) {
    add({rank_program, "run", "--worker", assignment.lease_addresses(rank), "--job",
         absl::StrCat(task.attempt().job()), "--attempt", absl::StrCat(task.attempt().number()),
         "--rank", absl::StrCat(rank)});
  };
  if (task.has_prepare()) {
    add_rank(0);
    return command;
  }

  command.environment = {{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                         {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                         {"TMPDIR", scratch_directory}};
  // Slots are the coordinator's business, and a rank's threads need more than one core.
  add({mpirun, "--map-by", ":OVERSUBSCRIBE", "--bind-to", "none", "--stdin", "none"});
  // Naming the transports saves probing for all the others.
  add({"--mca", "pml", "ob1", "--mca", "btl", "self,sm", "--mca", "osc", "sm"});
  add({"--mca", "coll", "basic,libnbc,self", "--mca", "accelerator", "null"});
  add({"--mca", "mpi_yield_when_idle", "1"});
  for (int rank = 0; rank < assignment.lease_addresses_size(); ++rank) {
    if (rank > 0) add({":"});
    add({"-n", "1"});
    add_rank(rank);
  }
  return command;
}

Command Launcher::ProbeFor(const std::string& gpu) const {
  return {.arguments = {rank_program, "probe"},
          .environment = {{"CUDA_VISIBLE_DEVICES", gpu}},
          .output = JoinPath(scratch_directory, gpu + ".log")};
}

}  // namespace gradmesh::worker
