#include "worker/daemon/launch.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/job_files.h"
#include "common/system/rpc/rpc.h"
#include "gradmesh/v1/cluster.grpc.pb.h"
#include "re2/re2.h"
#include "worker/comm/listen_interface.h"

namespace gradmesh::worker {
namespace {

constexpr char kAgentTask[] = "GRADMESH_AGENT_TASK";
constexpr char kBindShim[] = "gradmesh-bind.so";

struct Parameter {
  const char* name;
  const char* form;
};

constexpr char kUri[] = "prte_hnp_uri";
constexpr char kUriForm[] =
    R"([\w.@][\w.@-]{0,300};tcp://(\d+\.\d+\.\d+\.\d+)(?:,[\d.]+)*:(\d{1,5})[\d,:]*)";
constexpr std::array<Parameter, 4> kParameters = {{{"ess_base_nspace", R"([\w.@][\w.@-]{0,300})"},
                                                   {"ess_base_vpid", R"(\d{1,5})"},
                                                   {"ess_base_num_procs", R"(\d{1,5})"},
                                                   {kUri, kUriForm}}};

// Returns a search path that has `first` before the entries of an environment variable.
std::string Prepended(const std::string& first, const char* variable) {
  const char* rest = std::getenv(variable);
  return rest == nullptr || *rest == '\0' ? first : absl::StrCat(first, ":", rest);
}

Command OpenMpiCommand(const Launcher& launcher, const v1::Assignment& assignment,
                       std::string program, const std::string& interface) {
  const char* hooks = std::getenv("UCX_MEM_EVENTS");
  const char* home = std::getenv("HOME");
  const std::string programs = std::filesystem::path(launcher.rank_program).parent_path();
  const std::string shim = JoinPath(launcher.scratch_directory, kBindShim);
  return {.arguments = {std::move(program)},
          .environment = {{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                          {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                          {"TMPDIR", launcher.scratch_directory},
                          // Open MPI does not start without this variable.
                          {"HOME", home == nullptr ? launcher.scratch_directory : home},
                          // Ranks inherit these two variables from the launcher on their own host.
                          {"LD_PRELOAD", Prepended(shim, "LD_PRELOAD")},
                          {comm::kListenInterface, interface},
                          // Open MPI links UCX, which gradmesh does not use. Installing its memory
                          // hooks would double a rank's start-up time.
                          {"UCX_MEM_EVENTS", hooks == nullptr ? "no" : hooks},
                          // Each host runs its own gradmesh-rank, wherever that is installed.
                          {"PATH", Prepended(programs, "PATH")}},
          .output = job_files::LauncherLog(assignment.task().log_directory(), assignment.ranks(0))};
}

void Add(Command& command, std::initializer_list<std::string> words) {
  command.arguments.insert(command.arguments.end(), words);
}

}  // namespace

absl::StatusOr<Launcher> Launcher::Create(std::string mpirun, std::string scratch_directory) {
  Launcher launcher = {.prepare_program = SiblingProgram("gradmesh-prepare"),
                       .rank_program = SiblingProgram("gradmesh-rank"),
                       .gpu_rank_program = SiblingProgram("gradmesh-rank-cuda"),
                       .bind_shim = SiblingProgram(kBindShim),
                       .mpirun = std::move(mpirun),
                       .scratch_directory = std::move(scratch_directory)};
  GM_RETURN_IF_ERROR(launcher.MakeLinks());
  return launcher;
}

bool Launcher::HasLinks() const {
  std::error_code error;
  return std::filesystem::is_symlink(JoinPath(scratch_directory, kAgent), error) &&
         std::filesystem::is_symlink(JoinPath(scratch_directory, kBindShim), error);
}

absl::Status Launcher::MakeLinks() const {
  const auto link = [&](const std::string& target, std::string_view name) {
    return symlink(target.c_str(), JoinPath(scratch_directory, name).c_str()) == 0 ||
           errno == EEXIST;
  };
  if (link(SiblingProgram("gradmesh-worker"), kAgent) && link(bind_shim, kBindShim)) {
    return absl::OkStatus();
  }
  return SystemError(errno, "cannot create a symbolic link in ", scratch_directory);
}

std::string Launcher::LeaseSocket() const { return JoinPath(scratch_directory, "lease"); }

absl::Status Launcher::CheckBindShim() const {
  if (void* shim = dlopen(JoinPath(scratch_directory, kBindShim).c_str(), RTLD_NOW | RTLD_LOCAL)) {
    dlclose(shim);
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("cannot load ", bind_shim,
                   ", without which Open MPI would listen on all interfaces: ", dlerror()));
}

std::string Launcher::Daemon() const {
  return std::filesystem::path(mpirun).replace_filename("prted");
}

Command Launcher::CommandFor(const v1::Assignment& assignment, const std::string& interface) const {
  const v1::Task& task = assignment.task();
  const v1::Assignment::RankAddress& own = assignment.rank_addresses(0);
  const auto add_rank = [&](Command& command, const std::string& program, int rank) {
    Add(command, {program, "run", "--worker", assignment.rank_addresses(rank).lease_address(),
                  "--job", absl::StrCat(task.attempt().job()), "--attempt",
                  absl::StrCat(task.attempt().number()), "--rank", absl::StrCat(rank)});
  };
  if (task.has_prepare()) {
    Command command = {.output = job_files::LauncherLog(task.log_directory(), 0)};
    add_rank(command, prepare_program, 0);
    return command;
  }

  const bool spans_hosts = !own.address().empty();
  Command command = OpenMpiCommand(*this, assignment, mpirun, spans_hosts ? interface : "lo");
  // The coordinator has already assigned the slots, and a rank's threads need more than one core.
  Add(command, {"--map-by", ":OVERSUBSCRIBE", "--bind-to", "none", "--stdin", "none"});
  // Under a batch system such as Slurm, mpirun would otherwise use the allocation's hosts.
  Add(command, {"--prtemca", "ras", "^slurm,pbs,lsf,gridengine"});
  // Naming the transports saves probing for all the others.
  Add(command, {"--mca", "pml", "ob1", "--mca", "btl", spans_hosts ? "self,sm,tcp" : "self,sm",
                "--mca", "osc", "sm"});
  Add(command, {"--mca", "coll", "basic,libnbc,self", "--mca", "accelerator", "null"});
  Add(command, {"--mca", "mpi_yield_when_idle", "1"});
  if (spans_hosts) {
    command.environment[kAgentTask] =
        absl::StrCat(task.attempt().job(), " ", task.attempt().number(), " ", own.lease_address());
    Add(command, {"--prtemca", "plm", "ssh", "--prtemca", "plm_ssh_no_tree_spawn", "1"});
    Add(command, {"--prtemca", "plm_ssh_agent",
                  absl::StrCat(JoinPath(scratch_directory, kAgent), " ", kAgent)});
    // With this radix every daemon connects only to mpirun, the route that is probed before a
    // launch.
    Add(command,
        {"--prtemca", "prte_if_include", interface, "--prtemca", "rml_base_radix", "4096"});
  }
  const std::filesystem::path program = assignment.gpus().empty() ? rank_program : gpu_rank_program;
  for (int rank = 0; rank < assignment.rank_addresses_size(); ++rank) {
    if (rank > 0) Add(command, {":"});
    Add(command, {"-n", "1"});
    // Hosts are given by address, so that no host name has to resolve.
    const std::string& address = assignment.rank_addresses(rank).address();
    if (spans_hosts) Add(command, {"--host", address, "--wdir", "/"});
    add_rank(command, address == own.address() ? program : program.filename(), rank);
  }
  return command;
}

Command Launcher::DaemonFor(const v1::Assignment& assignment, const std::string& interface) const {
  Command command = OpenMpiCommand(*this, assignment, Daemon(), interface);
  Add(command, {"--allow-run-as-root", "--leave-session-attached", "--prtemca", "ess", "env",
                "--prtemca", "prte_if_include", interface});
  Add(command, {"--prtemca", "rml_base_radix", "4096", "--prtemca", "pmix_session_server", "1"});
  for (const Parameter& parameter : kParameters) {
    Add(command,
        {"--prtemca", parameter.name, assignment.daemon().parameters().at(parameter.name)});
  }
  return command;
}

Command Launcher::ProbeFor(const std::string& gpu) const {
  return {.arguments = {gpu_rank_program, "probe"},
          .environment = {{"CUDA_VISIBLE_DEVICES", gpu}},
          .output = JoinPath(scratch_directory, gpu + ".log")};
}

absl::StatusOr<Rendezvous> CheckDaemon(const v1::Daemon& daemon) {
  for (const auto& [name, form] : kParameters) {
    const auto found = daemon.parameters().find(name);
    if (found != daemon.parameters().end() && RE2::FullMatch(found->second, form)) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "mpirun asks for a daemon with ",
        found == daemon.parameters().end() ? "nothing" : Quoted(found->second), " as its ", name));
  }
  Rendezvous rendezvous;
  RE2::FullMatch(daemon.parameters().at(kUri), kUriForm, &rendezvous.address, &rendezvous.port);
  return rendezvous;
}

absl::Status RunAgent(std::span<const std::string> arguments) {
  const char* task = std::getenv(kAgentTask);
  int64_t job = 0;
  int number = 0;
  std::string worker;
  if (arguments.empty() || task == nullptr ||
      !RE2::FullMatch(task, R"((\d+) (\d+) (.+))", &job, &number, &worker)) {
    return BadInput("launch-agent is an internal command, which only a worker's mpirun may run");
  }
  v1::StartDaemonRequest request;
  request.mutable_attempt()->set_job(job);
  request.mutable_attempt()->set_number(number);
  request.mutable_daemon()->set_address(arguments[0]);
  const std::string command = absl::StrJoin(arguments, " ");
  for (const Parameter& parameter : kParameters) {
    RE2::PartialMatch(command, absl::StrCat("--prtemca ", parameter.name, R"( "?([^" ]+))"),
                      &(*request.mutable_daemon()->mutable_parameters())[parameter.name]);
  }
  GM_RETURN_IF_ERROR(CheckDaemon(request.daemon()).status());
  grpc::ClientContext context;
  v1::StartDaemonResponse response;
  return FromGrpc(v1::Lease::NewStub(Connect({worker}))->StartDaemon(&context, request, &response));
}

}  // namespace gradmesh::worker
