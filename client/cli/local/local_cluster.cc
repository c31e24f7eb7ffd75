#include "client/cli/local/local_cluster.h"

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"
#include "common/system/process/stop_signals.h"
#include "common/system/rpc/endpoint.h"
#include "common/system/security/private_files.h"

namespace gradmesh::cli {
namespace {

constexpr std::string_view kCoordinator = "gradmesh-coordinator";
constexpr std::string_view kWorker = "gradmesh-worker";
constexpr absl::Duration kStartTimeout = absl::Seconds(60);
constexpr absl::Duration kStopTimeout = absl::Seconds(10);

std::string CacheDirectory(const std::string& fallback) {
  for (const auto& [variable, below] : {std::pair{"GRADMESH_CACHE", ""},
                                        {"XDG_CACHE_HOME", "/gradmesh/data"},
                                        {"HOME", "/.cache/gradmesh/data"}}) {
    const char* value = std::getenv(variable);
    if (value == nullptr || *value == '\0') continue;
    std::string folder = absl::StrCat(value, below);
    // The cache holds copies of files that may be private. A folder that the user has chosen and
    // made keeps its permissions. The job reports one that cannot be made.
    std::error_code error;
    if (std::filesystem::create_directories(folder, error) || *below != '\0') {
      std::filesystem::permissions(folder, std::filesystem::perms::owner_all, error);
    }
    return folder;
  }
  return fallback;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Start(int slots,
                                                                  const std::string& job_directory,
                                                                  bool keeps_prepared_data) {
  // These credentials belong to a shared cluster, and the private worker must not inherit them.
  for (const char* variable : {kTokenVariable, "GRADMESH_CA"}) unsetenv(variable);
  std::unique_ptr<LocalCluster> cluster(new LocalCluster);
  GM_ASSIGN_OR_RETURN(cluster->scratch_, ScratchDirectory::Create());
  GM_ASSIGN_OR_RETURN(
      cluster->coordinator_,
      cluster->StartDaemon(
          kCoordinator,
          {"--storage", cluster->scratch_->path(), "--listen", cluster->address(),
           "--metrics-listen", "off", "--cache",
           keeps_prepared_data ? CacheDirectory(cluster->Path("cache")) : cluster->Path("cache"),
           "--job-directory", job_directory.empty() ? cluster->Path("job") : job_directory}));
  const absl::Time deadline = absl::Now() + kStartTimeout;
  while (LogTail(cluster->Path(absl::StrCat(kCoordinator, ".log"))).find("listening on") ==
         std::string::npos) {
    GM_RETURN_IF_ERROR(cluster->Interruption());
    if (absl::Now() > deadline) return absl::DeadlineExceededError("the coordinator did not start");
    absl::SleepFor(absl::Milliseconds(2));
  }
  std::vector<std::string> flags = {"--coordinator=" + cluster->address(), "--name=local",
                                    "--drain-timeout=0", "--metrics-listen=off"};
  if (slots > 0) flags.push_back(absl::StrCat("--slots=", slots));
  GM_ASSIGN_OR_RETURN(cluster->worker_, cluster->StartDaemon(kWorker, std::move(flags)));
  return cluster;
}

LocalCluster::~LocalCluster() {
  for (const Child* daemon : {worker_.get(), coordinator_.get()}) {
    if (daemon == nullptr) continue;
    daemon->process().Signal(SIGTERM);
    daemon->process().AwaitEnd(kStopTimeout);
  }
}

absl::Status LocalCluster::Interruption() const {
  GM_RETURN_IF_ERROR(InterruptionBySignal());
  return CheckDaemons();
}

absl::Status LocalCluster::CheckDaemons() const {
  for (const auto& [name, daemon] :
       {std::pair{kCoordinator, coordinator_.get()}, {kWorker, worker_.get()}}) {
    if (const auto ending = daemon == nullptr ? std::nullopt : daemon->ExitDescription()) {
      return absl::UnavailableError(absl::StrCat(
          name, " ", *ending, "; its log ends: ", LogTail(Path(absl::StrCat(name, ".log")))));
    }
  }
  return absl::OkStatus();
}

std::string LocalCluster::Path(std::string_view name) const {
  return JoinPath(scratch_->path(), name);
}

absl::StatusOr<std::unique_ptr<Child>> LocalCluster::StartDaemon(
    std::string_view program, std::vector<std::string> arguments) const {
  arguments.insert(arguments.begin(), SiblingProgram(program));
  // The output is the user's own, so it gets the permissions of their other files.
  arguments.push_back("--umask=" + CurrentUmask());
  return Child::Start(
      {.arguments = std::move(arguments), .output = Path(absl::StrCat(program, ".log"))});
}

}  // namespace gradmesh::cli
