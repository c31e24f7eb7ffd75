#include <filesystem>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/process/host.h"
#include "common/process/program.h"
#include "common/rpc/rpc.h"
#include "coordinator/exporter.h"
#include "coordinator/services.h"

namespace gradmesh::coordinator {
namespace {

struct Flags {
  std::string storage;
  std::string database;
  std::string cache;
  std::string job_directory;
  std::string listen = kDefaultCoordinator;
  std::string metrics_listen = "127.0.0.1:7471";
  double worker_timeout = absl::ToDoubleSeconds(StateMachine::Options().worker_timeout);
};

Coordinator::Options OptionsOf(const Flags& flags) {
  const auto absolute = [](const std::string& path, const std::string& fallback = "") {
    return path.empty() ? fallback : std::filesystem::absolute(path).string();
  };
  const std::string storage = absolute(flags.storage);
  return {.storage = storage,
          .database = absolute(flags.database, JoinPath(storage, "coordinator.db")),
          .job_directory = absolute(flags.job_directory),
          .rules = {.worker_timeout = absl::Seconds(flags.worker_timeout),
                    .cache_directory = absolute(flags.cache, JoinPath(storage, "cache")),
                    .has_one_worker = !flags.job_directory.empty()}};
}

absl::Status Run(const Flags& flags) {
  CatchStopSignals();
  const Coordinator::Options options = OptionsOf(flags);
  for (const std::string& path :
       {options.storage, options.job_directory, options.rules.cache_directory}) {
    if (!IsUtf8(path)) {
      return BadInput("the path ", Quoted(path), " is not UTF-8; choose another folder");
    }
  }
  GM_ASSIGN_OR_RETURN(const auto coordinator, Coordinator::Open(LocalFileSystem(), options));
  std::unique_ptr<Exporter> exporter;
  if (flags.metrics_listen != "off") {
    GM_ASSIGN_OR_RETURN(exporter, Exporter::Start(flags.metrics_listen, *coordinator));
    LOG(INFO) << "serving metrics on " << exporter->address();
  }
  const auto for_clients = MakeClientService(*coordinator);
  const auto for_workers = MakeClusterService(*coordinator);
  GM_ASSIGN_OR_RETURN(const RunningServer running,
                      Serve(flags.listen, {for_clients.get(), for_workers.get()}));
  LOG(INFO) << "listening on " << running.address;

  while (!AwaitStopSignal(absl::Milliseconds(250))) coordinator->Tick();
  coordinator->Stop();
  running.server->Shutdown(absl::ToChronoTime(absl::Now()));
  return absl::OkStatus();
}

}  // namespace
}  // namespace gradmesh::coordinator

int main(int argc, char** argv) {
  CLI::App app("Queues, plans and follows the jobs of a gradmesh cluster.", "gradmesh-coordinator");
  app.option_defaults()->always_capture_default();
  gradmesh::coordinator::Flags flags;
  app.add_option("--storage", flags.storage,
                 "The folder for jobs; workers must see it at this path")
      ->required();
  app.add_option("--listen", flags.listen, "HOST:PORT or unix:PATH for clients and workers");
  app.add_option("--metrics-listen", flags.metrics_listen, "HOST:PORT for Prometheus, or off");
  app.add_option("--database", flags.database, "By default STORAGE/coordinator.db");
  app.add_option("--cache", flags.cache, "The folder for prepared data; by default STORAGE/cache");
  app.add_option("--worker-timeout", flags.worker_timeout, "Seconds until a silent worker is lost")
      ->check(CLI::Range(2.0, 1e9));
  // For the private cluster of `gradmesh run`, which has one job.
  app.add_option("--job-directory", flags.job_directory)->group("");
  if (const std::optional<int> status = gradmesh::StartProgram(app, argc, argv)) return *status;
  return gradmesh::FinishProgram(app, gradmesh::coordinator::Run(flags));
}
