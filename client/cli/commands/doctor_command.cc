// `gradmesh doctor`: checks each worker of a cluster, and then times an all-reduce among them in a
// trial job. To check this host, it starts a private cluster and examines that.

#include <algorithm>
#include <climits>
#include <cmath>
#include <iostream>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/diagnosis.h"
#include "client/cli/local/local_cluster.h"
#include "client/cli/rpc/transfers.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "common/storage/file_system.h"
#include "common/system/process/stop_signals.h"

namespace gradmesh::cli {
namespace {

using Interruption = absl::FunctionRef<absl::Status()>;

constexpr absl::Duration kDoctorInterval = absl::Milliseconds(50);
constexpr absl::Duration kLongestTrial = absl::Minutes(3);
constexpr int kMostLocalRanks = 8;
constexpr int kTimedSteps = 30;
constexpr int kTrialUnits = 2048;

// The backward pass does almost nothing after the large layer's gradient, so no computation
// overlaps that gradient's all-reduce and hides its time.
constexpr char kTrialJob[] = R"(name: doctor
data: {train: rows.csv, features: {x: number, y: number}}
model: {layers: [{inputs: x, dense: {units: %1$d}}, {dense: {units: %1$d}}, {dense: {units: 1}}]}
losses: {label: y, loss: mse}
optimizer: {sgd: {learning_rate: 0}}
train: {batch_size: %2$d, steps: 1000000}
checkpoint: {enabled: false}
recovery: {max_retries: 0}
resources: {ranks: %2$d, max_seconds: 180}
)";

// Prints each finding as it is made, and counts the faults.
class Findings {
 public:
  void Add(const Finding& finding) {
    Print(finding, "BAD");
    if (!finding.remedy.empty()) ++faults_;
  }

  // Advice does not count as a fault, since the hardware may offer nothing better.
  static void AddAdvice(const Finding& finding) { Print(finding, "note"); }

  absl::Status Verdict() const {
    return faults_ == 0 ? absl::OkStatus()
                        : absl::FailedPreconditionError("found " + Counted(faults_, "fault"));
  }

 private:
  static void Print(const Finding& finding, std::string_view mark_of_remedy) {
    std::cout << absl::StreamFormat("  %-4s %-16s %s\n",
                                    finding.remedy.empty() ? "ok" : mark_of_remedy, finding.subject,
                                    Printable(finding.fact));
    if (!finding.remedy.empty()) std::cout << absl::StreamFormat("%24s%s\n", "", finding.remedy);
    std::cout.flush();
  }

  int faults_ = 0;
};

// Returns how many ranks fill the free GPUs, or the free slots of a cluster without GPUs. A smaller
// trial would leave some workers untested.
int FreeRanks(const v1::ListWorkersResponse& cluster) {
  int slots = 0;
  int gpus = 0;
  bool has_gpus = false;
  for (const v1::Worker& worker : cluster.workers()) {
    has_gpus |= !worker.gpus().empty();
    if (!worker.why_unavailable().empty()) continue;
    slots += worker.free_slots();
    gpus += std::min(worker.free_slots(), worker.free_gpus());
  }
  return has_gpus ? gpus : slots;
}

absl::StatusOr<v1::Job> SubmitTrial(const Client& client, const std::string& folder, int ranks) {
  std::string rows = "x,y\n";
  for (int row = 0; row < ranks * kTimedSteps; ++row) rows += "1,1\n";
  const JobOptions options = {.path = JoinPath(folder, "job.yaml")};
  GM_RETURN_IF_ERROR(WriteFile(LocalFileSystem(), JoinPath(folder, "rows.csv"), rows));
  GM_RETURN_IF_ERROR(
      WriteFile(LocalFileSystem(), options.path, absl::StrFormat(kTrialJob, kTrialUnits, ranks)));
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, LoadJob(options));
  v1::SubmitJobRequest request;
  *request.mutable_spec() = loaded.resolved;
  GM_RETURN_IF_ERROR(UploadFiles(client, /*all=*/true, request));
  return client.Call(&Api::SubmitJob, request);
}

// Returns whether the trial has taken enough steps, and every rank has reported its times.
bool IsTimed(const v1::Job& job) {
  const auto& ranks = job.progress().ranks();
  return job.progress().last_step().step() >= kTimedSteps && !ranks.empty() &&
         std::ranges::all_of(ranks, [](const auto& rank) { return rank.steps() > 0; });
}

Finding CheckTrial(const v1::Job& job) {
  if (job.state() == v1::Job::QUEUED) {
    return {"training", job.reason(), "ask for fewer --ranks, or try again later"};
  }
  if (!IsTimed(job)) {
    return {
        "training", job.has_failure() ? job.failure().message() : job.reason(),
        "see the workers' logs; between hosts, ranks need all TCP ports and distinct hostnames"};
  }
  if (job.workers_size() == 1) {
    return {"training", "works on one rank; timing an all-reduce takes two or more"};
  }
  // The shortest time is the best estimate, since the other ranks' times include waiting for the
  // rank that came last.
  double seconds = HUGE_VAL;
  for (const v1::RankActivity& rank : job.progress().ranks()) {
    // GPU work is asynchronous, so the wait for the all-reduce may be counted in any phase.
    const double rest =
        rank.device_memory_bytes() > 0 ? rank.compute_seconds() + rank.update_seconds() : 0;
    seconds =
        std::min(seconds, (rank.exchange_seconds() + rest) / static_cast<double>(rank.steps()));
  }
  constexpr double kBytes = sizeof(float) * kTrialUnits * kTrialUnits;
  const std::set<std::string> workers(job.workers().begin(), job.workers().end());
  return {"all-reduce", absl::StrFormat("%s among %s on %s in %.1f ms, or %s/s",
                                        FormatBytes(kBytes), Counted(job.workers_size(), "rank"),
                                        Counted(std::ssize(workers), "worker"), 1000 * seconds,
                                        FormatBytes(kBytes / seconds))};
}

Finding CheckTransports(const v1::Job& job, const v1::ListWorkersResponse& cluster) {
  std::set<std::string> transports;
  for (const v1::RankActivity& rank : job.progress().ranks()) {
    transports.insert(rank.nccl_transports().begin(), rank.nccl_transports().end());
  }
  if (transports.empty()) {
    return {"NCCL", "cannot tell which transports it uses",
            "on the workers, unset NCCL_DEBUG_FILE and keep INIT in NCCL_DEBUG_SUBSYS"};
  }
  Finding finding = {"NCCL", "over " + absl::StrJoin(transports, ", ")};
  if (!transports.contains("NET/Socket")) return finding;
  std::set<std::string> hosts;
  for (const v1::Worker& worker : cluster.workers()) {
    if (std::ranges::count(job.workers(), worker.name()) > 0) hosts.insert(worker.host());
  }
  finding.remedy =
      hosts.size() > 1
          ? "NET/Socket is plain TCP; if the hosts have InfiniBand or RoCE, give the workers "
            "/dev/infiniband, libibverbs and an unlimited memlock, and check NCCL_IB_DISABLE"
          : "NET/Socket is plain TCP, which on one host is needed only by MIG slices and shared "
            "GPUs; check NCCL_P2P_DISABLE, NCCL_SHM_DISABLE and /dev/shm";
  return finding;
}

// Runs the trial job until it has been timed, has ended or has run out of time, and returns its
// state at that moment. The job is then cancelled and deleted.
absl::StatusOr<v1::Job> RunTrial(const Client& client, int ranks, Interruption interruption) {
  GM_ASSIGN_OR_RETURN(const auto scratch, ScratchDirectory::Create());
  GM_ASSIGN_OR_RETURN(v1::Job job, SubmitTrial(client, scratch->path(), ranks));
  const absl::Cleanup removal = [&client, id = job.id()] {
    client.CallWithId(&Api::CancelJob, id).IgnoreError();
    client.CallWithId(&Api::DeleteJob, id).IgnoreError();
  };
  const absl::Time deadline = absl::Now() + kLongestTrial;
  while (!IsTimed(job) && !HasEnded(job) && absl::Now() < deadline) {
    absl::SleepFor(kDoctorInterval);
    GM_RETURN_IF_ERROR(interruption());
    GM_ASSIGN_OR_RETURN(job, client.PollJob(job.id()));
  }
  return job;
}

absl::Status Examine(const Client& client, const Arguments& arguments, Interruption interruption) {
  GM_ASSIGN_OR_RETURN(const v1::ListWorkersResponse cluster, client.List(&Api::ListWorkers));
  Findings findings;
  for (const v1::Worker& worker : cluster.workers()) {
    std::cout << Printable(arguments.on_cluster ? worker.name() : worker.host()) << ", with "
              << Counted(worker.slots(), "slot") << '\n';
    for (const Finding& finding : Diagnose(worker, cluster)) findings.Add(finding);
  }
  std::cout << "a trial job\n" << std::flush;
  const int ranks = arguments.job.ranks.value_or(
      std::min(FreeRanks(cluster), arguments.on_cluster ? INT_MAX : kMostLocalRanks));
  if (ranks == 0) {
    findings.Add({"training", "no worker has a free slot", "start a worker, or try again later"});
    return findings.Verdict();
  }
  GM_ASSIGN_OR_RETURN(const v1::Job trial, RunTrial(client, ranks, interruption));
  findings.Add(CheckTrial(trial));
  if (IsTimed(trial) && trial.plan().device() == v1::CUDA && trial.workers_size() > 1) {
    Findings::AddAdvice(CheckTransports(trial, cluster));
  }
  return findings.Verdict();
}

}  // namespace

absl::Status Doctor(const Arguments& arguments) {
  CatchStopSignals();
  if (arguments.on_cluster) {
    GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
    return Examine(client, arguments, InterruptionBySignal);
  }
  GM_ASSIGN_OR_RETURN(const auto cluster, LocalCluster::Start(arguments.job.ranks.value_or(0), "",
                                                              /*keeps_prepared_data=*/false));
  const Client client(Endpoint{cluster->address()});
  // The worker probes its GPUs before it joins. That probe has a deadline, so this wait needs none.
  while (client.List(&Api::ListWorkers).value_or(v1::ListWorkersResponse()).workers().empty()) {
    GM_RETURN_IF_ERROR(cluster->Interruption());
    absl::SleepFor(kDoctorInterval);
  }
  return Examine(client, arguments, [&] { return cluster->Interruption(); });
}

}  // namespace gradmesh::cli
