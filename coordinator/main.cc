// gradmesh-coordinator: reads its flags, opens the Coordinator, and serves it until a stop signal.

#include <thread>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/paths.h"
#include "common/system/metrics/metrics_server.h"
#include "common/system/process/host.h"
#include "common/system/process/program.h"
#include "common/system/process/stop_signals.h"
#include "common/system/rpc/rpc.h"
#include "common/system/security/private_files.h"
#include "common/system/security/roots.h"
#include "coordinator/auth/cluster_files.h"
#include "coordinator/grpc_services.h"
#include "coordinator/monitoring/exporter.h"
#include "coordinator/persistence/storage_identity.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(250);
constexpr absl::Duration kSweepInterval = absl::Seconds(1);

struct Flags {
  std::string storage;
  std::string database;
  bool rebuild_database = false;
  std::string cache;
  int64_t cache_limit = Options().cache_limit;
  std::string job_directory;
  std::string listen = kDefaultCoordinator;
  std::string metrics_listen = "127.0.0.1:7471";
  double metrics_linger = 300;
  double worker_timeout = absl::ToDoubleSeconds(StateMachine::Options().worker_timeout);

  TlsFiles tls;
  std::string accounts;
  bool insecure = false;
  std::string umask = kPrivateUmask;
  std::vector<std::string> roots;

  int queue_limit = Options().queue_limit;
  int64_t upload_limit = Options().upload_limit;
  double retention_days = 0;
};

std::string Absolute(const std::string& path, const std::string& fallback = "") {
  return path.empty() ? fallback : AbsolutePath(path);
}

Options OptionsOf(const Flags& flags) {
  const std::string storage = Absolute(flags.storage);
  Options options = {.storage = storage,
                     .database = Absolute(flags.database, JoinPath(storage, "coordinator.db")),
                     .rebuilds_database = flags.rebuild_database,
                     .cache = Absolute(flags.cache, JoinPath(storage, "cache")),
                     .cache_limit = flags.cache_limit,
                     .job_directory = Absolute(flags.job_directory),
                     .rules = {.worker_timeout = absl::Seconds(flags.worker_timeout),
                               .has_one_worker = !flags.job_directory.empty()},
                     .files = {.confines = !flags.accounts.empty() || !flags.roots.empty()},
                     .queue_limit = flags.queue_limit,
                     .upload_limit = flags.upload_limit};
  if (flags.retention_days > 0) options.retention = absl::Hours(24 * flags.retention_days);
  if (flags.job_directory.empty()) {
    options.storage_memo = StorageMemoPath(storage, Absolute(flags.accounts));
  }
  options.files.hidden = PrivatePathsOf(options);
  for (const std::string* secret : {&flags.accounts, &flags.tls.key}) {
    if (!secret->empty()) options.files.hidden.push_back(Absolute(*secret));
  }
  std::ranges::copy(PathsOfCredentials(), std::back_inserter(options.files.hidden));
  options.files.roots = FormsOfRoots(flags.roots);
  return options;
}

absl::Status CheckFlags(const Flags& flags, const Options& options) {
  if (flags.storage.empty()) return BadInput("--storage is required, as a flag or in --config");
  for (const std::string& path : {options.storage, options.job_directory, options.cache}) {
    if (!IsUtf8(path)) {
      return BadInput("the path ", Quoted(path), " is not UTF-8; choose another folder");
    }
  }
  if (IsUrl(options.database)) {
    return BadInput(
        "the database cannot be in an object store; give --database a path on a local "
        "disk, such as /var/lib/gradmesh/coordinator.db");
  }
  if (flags.tls.certificate.empty() != flags.tls.key.empty()) {
    return BadInput("--certificate and --key go together");
  }
  if (!flags.accounts.empty() && flags.tls.empty()) {
    return BadInput("--accounts needs --certificate and --key, since tokens travel only under TLS");
  }
  if (IsLocalAddress(flags.listen) || !flags.accounts.empty() || flags.insecure) {
    return absl::OkStatus();
  }
  return BadInput("anyone who reaches ", flags.listen,
                  " could run jobs and read the workers' files; use the TLS and the "
                  "accounts that gradmesh init makes, or else give --insecure");
}

absl::Status Run(const Flags& flags) {
  GM_ASSIGN_OR_RETURN(const mode_t mask, SetUmask(flags.umask));
  CatchStopSignals();
  RaiseOpenFileLimit();
  Options options = OptionsOf(flags);
  options.accounts = flags.accounts;
  options.umask = mask;
  GM_RETURN_IF_ERROR(CheckFlags(flags, options));
  GM_ASSIGN_OR_RETURN(const auto accounts, AccountBook::Open(LocalFileSystem(), flags.accounts));
  GM_ASSIGN_OR_RETURN(const auto coordinator, Coordinator::Open(AnyFileSystem(), options));
  for (const v1::Account& account : accounts->List().value_or(std::vector<v1::Account>())) {
    coordinator->engine().Update([&](StateMachine& state) { state.SetEntitlement(account); });
  }

  const auto collect = [&](Samples& samples) {
    coordinator->engine().Read([&](const StateMachine& state) {
      CollectMetrics(state, absl::Now(), absl::Seconds(flags.metrics_linger), samples);
    });
  };
  const auto targets = [&] { return coordinator->engine().Read(ListTargets); };
  GM_ASSIGN_OR_RETURN(
      const auto exporter,
      MetricsServer::Start({flags.metrics_listen, flags.tls, flags.insecure, collect, targets}));
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  const auto for_clients = MakeClientService(*coordinator, *accounts);
  const auto for_workers = MakeClusterService(*coordinator, *accounts);
  GM_ASSIGN_OR_RETURN(const RunningServer running,
                      Serve(flags.listen, {for_clients.get(), for_workers.get()}, flags.tls));
  accounts->gate().Open(running.address, flags.insecure);
  LOG(INFO) << "listening on " << running.address;

  std::jthread ticker([&](const std::stop_token& stop) {
    // This thread rests for as long as it has worked, so that requests get the lock half the time.
    while (!stop.stop_requested()) absl::SleepFor(std::min(coordinator->Tick(kTick), kTick));
  });
  while (!AwaitStopSignal(kSweepInterval)) coordinator->deleter().Sweep();
  ticker.request_stop();
  coordinator->Stop();
  running.server->Shutdown(absl::ToChronoTime(absl::Now()));
  return absl::OkStatus();
}

void AddOptions(CLI::App& app, Flags& flags) {
  const auto add_path = [&](const std::string& name, auto& path, const std::string& help) {
    return app.add_option(name, path, help)->type_name("PATH")->check([](const std::string& given) {
      return std::string(CheckPath(given).message());
    });
  };
  AddConfigOption(app);
  add_path("--storage", flags.storage,
           "The shared folder or s3:// URL for jobs' logs, checkpoints and models. Every worker "
           "must see it at this same path");
  app.add_option("--listen", flags.listen,
                 "The address at which clients and workers connect: HOST:PORT or unix:PATH");
  app.add_option("--metrics-listen", flags.metrics_listen,
                 "The address at which Prometheus reads /metrics: HOST:PORT, or off");
  app.add_option("--metrics-linger", flags.metrics_linger,
                 "How many seconds a job stays in /metrics after it has ended")
      ->check(CLI::Range(0.0, 1e9));
  add_path("--database", flags.database,
           "The SQLite file that holds the queue; by default STORAGE/coordinator.db. Put it on a "
           "local disk if the storage is NFS or S3");
  app.add_flag("--rebuild-database", flags.rebuild_database,
               "If the database is lost, damaged or older than the storage, make it again from the "
               "storage before serving");
  add_path("--cache", flags.cache,
           "The folder in which prepared data is cached; by default STORAGE/cache");
  app.add_option("--cache-limit", flags.cache_limit,
                 "The size of each account's cache of prepared data, such as 50GB. Beyond it, old "
                 "entries are evicted")
      ->envname("GRADMESH_CACHE_LIMIT")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  app.add_option("--worker-timeout", flags.worker_timeout,
                 "After how many seconds without a heartbeat a worker counts as lost, so that its "
                 "jobs restart elsewhere")
      ->check(CLI::Range(2.0, 1e9));
  AddTlsOptions(app, flags.tls);
  add_path("--ca", flags.tls.ca,
           "The CA certificate. Only clients with a certificate signed by it may read /metrics");
  add_path("--accounts", flags.accounts,
           "The file of accounts that gradmesh init writes. With it, every call needs a token");
  app.add_flag("--insecure", flags.insecure,
               "Serve other hosts and other Unix users without TLS or tokens. Anyone who can "
               "connect can then run jobs");
  app.add_option("--umask", flags.umask, kUmaskHelp);
  app.add_option(
         "--allow-root", flags.roots,
         "A folder that jobs may read, such as /home/{user} or s3://bucket/{user}, where {user} "
         "is the job's owner. May be repeated")
      ->type_name("PATH")
      ->check([](const std::string& given) { return std::string(CheckRoot(given).message()); })
      ->default_str("");
  app.add_option("--queue-limit", flags.queue_limit,
                 "How many jobs each account may have queued, running or paused")
      ->check(CLI::PositiveNumber);
  app.add_option("--upload-limit", flags.upload_limit,
                 "How much uploaded data each account may keep, such as 100GB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  app.add_option(
         "--retention-days", flags.retention_days,
         "Delete each job, including its model, this many days after it has ended; 0 means never")
      ->check(CLI::Range(0.0, 1e6));
  // This hidden flag is for the private cluster of `gradmesh run`, which has one job.
  app.add_option("--job-directory", flags.job_directory)->group("");
}

}  // namespace
}  // namespace gradmesh::coordinator

int main(int argc, char** argv) {
  CLI::App app(
      "The central daemon of a gradmesh cluster. It queues jobs, plans them, places them on "
      "workers and restarts them after failures.",
      "gradmesh-coordinator");
  app.footer("Example: gradmesh-coordinator --config /etc/gradmesh/coordinator/coordinator.toml");
  app.option_defaults()->always_capture_default();
  gradmesh::coordinator::Flags flags;
  gradmesh::coordinator::AddOptions(app, flags);
  gradmesh::StartProgram(app, argc, argv);
  gradmesh::EndProgram(app, gradmesh::coordinator::Run(flags));
}
