// gradmesh-worker: the daemon that offers one host's slots to the coordinator, and starts and
// supervises the ranks that are assigned to them.

#include <unistd.h>

#include <random>

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/storage/file_system.h"
#include "common/system/metrics/metrics_server.h"
#include "common/system/process/host.h"
#include "common/system/process/program.h"
#include "common/system/process/scratch_directory.h"
#include "common/system/process/stop_signals.h"
#include "common/system/rpc/rpc.h"
#include "common/system/security/private_files.h"
#include "worker/daemon/coordinator_link.h"
#include "worker/daemon/exporter.h"
#include "worker/daemon/lease_service.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kSuperviseInterval = absl::Milliseconds(10);
// An exiting worker waits this long for its handovers and logs to reach the storage.
constexpr absl::Duration kLastWrites = absl::Seconds(8);

struct Flags {
  EndpointFlags coordinator;
  MetricsServer::Options metrics = {.address = "127.0.0.1:0"};
  std::string name = HostName();
  int slots = 0;
  int threads_per_slot = 0;
  int ranks_per_gpu = 1;
  std::string mpirun = SiblingProgram(GRADMESH_MPIRUN);
  std::string interface;
  double drain_timeout = 60;
  LocalCache cache;
  std::string umask = kPrivateUmask;
};

v1::HostFacts FactsOf(const Launcher& launcher) {
  v1::HostFacts facts;
  facts.set_open_file_limit(OpenFileLimit());
  facts.set_free_shared_memory_bytes(FreeBytes("/dev/shm"));
  facts.set_free_temporary_bytes(FreeBytes(launcher.scratch_directory));
  for (const std::string& path :
       {launcher.prepare_program, launcher.rank_program, launcher.mpirun, launcher.Daemon()}) {
    if (access(path.c_str(), X_OK) != 0) facts.add_missing_programs(Printable(path));
  }
  if (!launcher.CheckBindShim().ok()) facts.add_missing_programs(Printable(launcher.bind_shim));
  if (const std::string s3 = SiblingProgram("gradmesh-s3.so"); access(s3.c_str(), R_OK) != 0) {
    facts.add_missing_programs(Printable(s3));
  }
  return facts;
}

v1::WorkerInfo InfoOf(const Flags& flags, const Gpus& gpus, const Launcher& launcher) {
  std::random_device random;
  v1::WorkerInfo info;
  info.set_id(absl::StrCat(absl::Hex(random()), "-", absl::Hex(random())));
  info.set_name(Printable(flags.name));
  info.set_host(Printable(HostName()));
  info.set_host_id(HostId());
  info.set_version(kVersion);
  const int cores = UsableCores();
  gpus.Describe(info);
  const int natural_slots = info.gpus().empty()
                                ? std::max(1, cores / std::max(1, flags.threads_per_slot))
                                : info.gpus_size();
  info.set_slots(flags.slots > 0 ? flags.slots : natural_slots);
  info.set_threads_per_slot(flags.threads_per_slot > 0 ? flags.threads_per_slot
                                                       : std::max(1, cores / info.slots()));
  info.set_memory_bytes(UsableMemory());
  info.set_lease_address("unix:" + launcher.LeaseSocket());
  *info.mutable_facts() = FactsOf(launcher);
  return info;
}

// Gives the running jobs time to save a checkpoint and stop. The coordinator commits it, and ends
// the attempts. If the coordinator is away, it finds their handovers later. A second stop signal
// ends the wait.
void Drain(Supervisor& supervisor, const CoordinatorLink& link, absl::Duration timeout) {
  supervisor.Drain();
  const absl::Time deadline = absl::Now() + timeout;
  while (!supervisor.Supervise(link.IsDisconnected()) && absl::Now() < deadline &&
         (!link.IsDisconnected() || supervisor.HasUnsavedWork()) && StopSignalCount() < 2) {
    absl::SleepFor(kSuperviseInterval);
  }
}

absl::Status Run(const Flags& flags) {
  GM_ASSIGN_OR_RETURN(const Endpoint coordinator, ReadEndpoint(flags.coordinator));
  GM_RETURN_IF_ERROR(SetUmask(flags.umask).status());
  CatchStopSignals();
  RaiseOpenFileLimit();
  std::optional<Interface> interface;
  if (!flags.interface.empty()) {
    GM_ASSIGN_OR_RETURN(interface, ResolveInterface(flags.interface));
  }
  GM_ASSIGN_OR_RETURN(const auto scratch, ScratchDirectory::Create());
  GM_ASSIGN_OR_RETURN(const Launcher launcher, Launcher::Create(flags.mpirun, scratch->path()));
  const Gpus gpus(launcher, flags.ranks_per_gpu);
  Supervisor supervisor(InfoOf(flags, gpus, launcher), gpus, launcher,
                        {AbsolutePath(flags.cache.folder), flags.cache.limit});
  LeaseServer leases(supervisor);
  GM_RETURN_IF_ERROR(supervisor.health().KeepListening([&] { return leases.Listen(); }));
  MetricsServer::Options metrics = flags.metrics;
  metrics.tls.ca = flags.coordinator.ca;
  metrics.collect = [&](Samples& samples) { CollectMetrics(supervisor, samples); };
  GM_ASSIGN_OR_RETURN(const auto exporter, MetricsServer::Start(metrics));
  if (exporter != nullptr) supervisor.SetMetricsAddress(exporter->address());
  supervisor.health().Check();
  const CoordinatorLink link(coordinator, interface, supervisor);

  while (!AwaitStopSignal(kSuperviseInterval) && link.refusal().ok()) {
    supervisor.Supervise(link.IsDisconnected());
  }
  if (link.refusal().ok()) Drain(supervisor, link, absl::Seconds(flags.drain_timeout));
  supervisor.Leave();
  while (!supervisor.Supervise(link.IsDisconnected())) absl::SleepFor(kSuperviseInterval);
  const absl::Time deadline = absl::Now() + kLastWrites;
  while (supervisor.IsWriting() && absl::Now() < deadline) absl::SleepFor(kSuperviseInterval);
  return link.refusal();
}

}  // namespace
}  // namespace gradmesh::worker

int main(int argc, char** argv) {
  CLI::App app(
      "Joins this host to a gradmesh cluster, and runs the training processes (ranks) that "
      "the coordinator assigns to it.",
      "gradmesh-worker");
  if (argc > 1 && std::string_view(argv[1]) == gradmesh::worker::kAgent) {
    gradmesh::EndProgram(
        app, gradmesh::worker::RunAgent(std::vector<std::string>(argv + 2, argv + argc)));
  }
  gradmesh::worker::Flags flags;
  app.footer("Example: gradmesh-worker --config /etc/gradmesh/worker/worker.toml --name gpu-7");
  gradmesh::AddConfigOption(app);
  gradmesh::AddEndpointOptions(app, flags.coordinator);
  app.add_option("--metrics-listen", flags.metrics.address,
                 "HOST:PORT on which to serve Prometheus metrics (port 0 picks a free one), or off")
      ->capture_default_str();
  gradmesh::AddTlsOptions(app, flags.metrics.tls);
  app.add_flag("--insecure", flags.metrics.insecure, "Serve metrics to other hosts without TLS");
  app.add_option("--umask", flags.umask, gradmesh::kUmaskHelp)->capture_default_str();
  app.add_option("--name", flags.name, "The name of this worker in listings and messages")
      ->capture_default_str();
  app.add_option("--slots", flags.slots,
                 "How many ranks may run here at once (default: one per GPU; without GPUs, the "
                 "number of cores divided by --threads-per-slot)")
      ->check(CLI::Range(1, 4096));
  app.add_option("--threads-per-slot", flags.threads_per_slot,
                 "CPU threads for each rank (default: the number of cores divided by --slots)")
      ->check(CLI::Range(1, 1024));
  app.add_option("--ranks-per-gpu", flags.ranks_per_gpu,
                 "How many ranks may share one GPU, each with an equal part of its memory")
      ->envname("GRADMESH_RANKS_PER_GPU")
      ->capture_default_str()
      ->check(CLI::Range(1, 64));
  app.add_option("--interface", flags.interface,
                 "The network interface, by name or IPv4 address, over which ranks talk to other "
                 "hosts (default: the one that reaches the coordinator)");
  app.add_option("--drain-timeout", flags.drain_timeout,
                 "Seconds that jobs get to save a checkpoint when the worker is stopped")
      ->capture_default_str()
      ->check(CLI::Range(0.0, 1e9));
  app.add_option("--cache", flags.cache.folder,
                 "The folder on this host's disk for prepared data from an object store (default: "
                 "~/.cache/gradmesh/worker)")
      ->envname("GRADMESH_WORKER_CACHE")
      ->type_name("PATH")
      ->check([](const std::string& given) {
        return std::string(gradmesh::CheckIsNoUrl(given).message());
      });
  app.add_option("--cache-limit", flags.cache.limit,
                 "The size of that cache, beyond which old entries are evicted (default: 50GB)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  app.add_option("--mpirun", flags.mpirun, "The path of Open MPI's mpirun")->capture_default_str();
  gradmesh::StartProgram(app, argc, argv);
  gradmesh::EndProgram(app, gradmesh::worker::Run(flags));
}
