#include "coordinator/monitoring/exporter.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/job/state.h"
#include "common/job/timestamps.h"
#include "nlohmann/json.hpp"

namespace gradmesh::coordinator {
namespace {

void AddGpu(const v1::WorkerInfo& worker, const v1::Gpu& gpu, Samples& samples) {
  const Labels labels = {{"worker", worker.name()}, {"gpu", gpu.uuid()}, {"model", gpu.model()}};
  samples.Add("gpu_memory_bytes", "The memory of a GPU.", labels, gpu.memory_bytes());
  if (gpu.has_used_memory_bytes()) {
    samples.Add("gpu_used_memory_bytes", "The memory of a GPU that all processes together use.",
                labels, gpu.used_memory_bytes());
  }
  if (gpu.has_utilization()) {
    samples.Add("gpu_utilization_ratio", "The share of time in which a kernel runs.", labels,
                gpu.utilization());
  }
}

void AddWorkers(const StateMachine& state, Samples& samples) {
  const std::vector<FreeCapacity> capacity = state.ledger().Capacity();
  std::map<std::string, bool> is_lost;
  for (const std::string& name : state.workers().Lost()) is_lost[name] = true;
  std::map<std::string, int> slots = {{"free", 0}, {"busy", 0}};
  std::map<std::string, int> gpus = slots;
  // Workers that share a host may offer the same GPU.
  std::set<std::string_view> counted;
  for (const FreeCapacity& available : capacity) {
    is_lost[available.worker->name()] = false;
    slots["free"] += available.free_slots;
    slots["busy"] += available.worker->slots() - available.free_slots;
    for (const v1::Gpu& gpu : available.worker->gpus()) {
      if (!counted.insert(gpu.uuid()).second) continue;
      ++gpus[std::ranges::count(available.free_gpus, &gpu) > 0 ? "free" : "busy"];
      AddGpu(*available.worker, gpu, samples);
    }
  }
  samples.Add("workers", "Workers that have joined.", {}, capacity.size());
  for (const auto& [name, lost] : is_lost) {
    samples.Add("worker_lost", "Whether a worker has gone without being stopped.",
                {{"worker", name}}, lost);
  }
  for (const auto& [use, count] : slots) {
    samples.Add("slots", "Slots of all workers.", {{"state", use}}, count);
  }
  for (const auto& [use, count] : gpus) {
    samples.Add("gpus", "GPUs of all workers.", {{"state", use}}, count);
  }
}

void AddQueue(const StateMachine& state, absl::Time now, Samples& samples) {
  std::map<int, int> jobs;
  for (const auto& [id, record] : state.jobs().records()) ++jobs[record.job().state()];
  for (int kind = v1::Job::QUEUED; kind <= v1::Job::State_MAX; ++kind) {
    samples.Add("jobs", "Jobs by state.", {{"state", StateName(static_cast<v1::Job::State>(kind))}},
                jobs[kind]);
  }
  absl::Time oldest = now;
  std::map<std::string_view, int> waiting;
  for (const auto& [id, queued] : state.scheduler().queued()) {
    oldest = std::min(oldest, queued.since);
    ++waiting[queued.ticket.owner];
  }
  samples.Add("queue_longest_wait_seconds", "How long the oldest queued job has waited.", {},
              absl::ToDoubleSeconds(now - oldest));
  for (const auto& [name, user] : state.ledger().shares().users()) {
    if (!user.has_had_a_job) continue;
    const Labels labels = {{"user", name}};
    samples.Add("user_queued_jobs", "A user's jobs in the queue.", labels, waiting[name]);
    samples.Add("user_slots", "The slots that a user's jobs hold.", labels, user.held);
    samples.Add("user_recent_slots", "The moving mean of a user's slots, which fair sharing uses.",
                labels, user.RecentSlots(now));
    if (user.quota > 0) {
      samples.Add("user_quota_slots", "The most slots that a user's jobs may hold.", labels,
                  user.quota);
    }
  }
}

void AddProgress(const v1::Progress& progress, const Labels& labels, Samples& samples) {
  const v1::StepRecord& step = progress.last_step();
  samples.Add("job_step", "The latest step.", labels, step.step());
  samples.Add("job_loss", "The loss of the latest step.", labels, step.loss());
  samples.Add("job_learning_rate", "The learning rate of the latest step.", labels,
              step.learning_rate());
  samples.Add("job_rows_per_second", "Training rows a second, over the latest steps.", labels,
              progress.rows_per_second());
  samples.Add("job_tokens_per_second", "Training tokens a second, over the latest steps.", labels,
              progress.tokens_per_second());
  samples.Add("job_peak_flops_ratio",
              "The share of its device's arithmetic peak that the first rank reaches.", labels,
              progress.share_of_peak());
  if (progress.has_gradient_norm()) {
    samples.Add("job_gradient_norm", "The latest gradient norm that was measured.", labels,
                progress.gradient_norm());
  }
  if (progress.has_checkpoint_stall_seconds()) {
    samples.Add("job_checkpoint_stall_seconds", "How long the latest checkpoint held training up.",
                labels, progress.checkpoint_stall_seconds());
  }
  if (progress.evaluations().empty()) return;
  for (const v1::EvalRecord::Entry& entry : progress.evaluations().rbegin()->metrics()) {
    samples.Add("job_evaluation", "The results of the latest evaluation.",
                With(labels, "metric", entry.name()), entry.value());
  }
}

// Communication time includes the wait for the slowest rank, so only a rank's own work counts.
void AddSlowestRank(const std::vector<v1::RankActivity>& ranks, const Labels& labels,
                    Samples& samples) {
  if (ranks.size() < 2) return;
  std::vector<double> work;
  work.reserve(ranks.size());
  for (const v1::RankActivity& rank : ranks) {
    work.push_back((rank.data_seconds() + rank.compute_seconds() + rank.update_seconds()) /
                   std::max<int64_t>(1, rank.steps()));
  }
  samples.Add("job_slowest_rank", "The rank that works longest in a step.", labels,
              std::ranges::max_element(work) - work.begin());
  std::ranges::sort(work);
  samples.Add("job_slowest_rank_ratio",
              "The slowest rank's time in a step, divided by the median rank's.", labels,
              work.back() / std::max(work[(work.size() - 1) / 2], 1e-9));
}

void AddJob(const v1::Job& job, const AttemptMonitor::Running* running, absl::Time now,
            Samples& samples) {
  const v1::Progress& progress = job.progress();
  const Labels labels = {{"job_id", absl::StrCat(job.id())}, {"job_name", job.name()}};
  samples.Add("job_info", "Always 1; the labels give the job's owner and state.",
              With(With(labels, "user", job.owner()), "state", StateName(job.state())), 1);
  samples.Add("job_total_steps", "The step at which the job will end.", labels,
              progress.total_steps());
  samples.Add("job_ranks", "The number of ranks that the job last ran on.", labels,
              job.workers_size());
  samples.Add("job_loss_not_finite", "Whether the latest loss is infinite or NaN.", labels,
              job.failure().not_finite() || !std::isfinite(progress.last_step().loss()));
  const absl::Duration wall =
      (HasEnded(job) ? FromTimestamp(job.end_time()) : now) - FromTimestamp(job.start_time());
  samples.Add(
      "job_useful_ratio", "The share of wall time in steps that were kept.", labels,
      std::min(1.0, progress.useful_seconds() / std::max(absl::ToDoubleSeconds(wall), 1e-9)));
  for (const std::string_view cause : cause::kAll) {
    const auto found = job.restarts_by_cause().find(cause);
    samples.Add("job_restarts_total",
                "How often the job has been interrupted and queued again, by cause.",
                With(labels, "cause", std::string(cause)),
                found == job.restarts_by_cause().end() ? 0 : found->second);
  }
  if (progress.has_last_step()) AddProgress(progress, labels, samples);
  if (!job.checkpoints().empty()) {
    samples.Add("job_checkpoint_step", "The step of the newest checkpoint.", labels,
                job.checkpoints().rbegin()->step());
  }
  if (running == nullptr) return;
  samples.Add("job_step_age_seconds",
              "The time since the latest step, or since training last started.", labels,
              absl::ToDoubleSeconds(now - running->last_step));
  if (job.spec().checkpoint().enabled()) {
    samples.Add("job_checkpoint_age_seconds",
                "The time since the latest checkpoint, or since training last started.", labels,
                absl::ToDoubleSeconds(now - running->staged.last_commit()));
  }
  AddSlowestRank(running->watch.RecentActivity(), labels, samples);
}

}  // namespace

void CollectMetrics(const StateMachine& state, absl::Time now, absl::Duration linger,
                    Samples& samples) {
  AddWorkers(state, samples);
  AddQueue(state, now, samples);
  for (const auto& [id, record] : state.jobs().records()) {
    const v1::Job& job = record.job();
    if (!job.has_start_time() || (HasEnded(job) && now - FromTimestamp(job.end_time()) > linger)) {
      continue;
    }
    AddJob(job, job.state() == v1::Job::RUNNING ? &state.attempts().running().at(id) : nullptr, now,
           samples);
  }
}

std::string ListTargets(const StateMachine& state) {
  nlohmann::json groups = nlohmann::json::array();
  for (const FreeCapacity& available : state.ledger().Capacity()) {
    const v1::WorkerInfo& worker = *available.worker;
    if (worker.metrics_address().empty()) continue;
    groups.push_back({{"targets", nlohmann::json::array({worker.metrics_address()})},
                      {"labels", {{"worker", worker.name()}, {"host", worker.host()}}}});
  }
  return groups.dump();
}

}  // namespace gradmesh::coordinator
