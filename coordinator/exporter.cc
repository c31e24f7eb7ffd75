#include "coordinator/exporter.h"

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/job/state.h"
#include "prometheus/gauge.h"
#include "prometheus/registry.h"

namespace gradmesh::coordinator {
namespace {

// Long enough for a scrape to see a job's last values.
constexpr absl::Duration kLinger = absl::Minutes(5);

class Gauges {
 public:
  void Add(const std::string& name, const std::string& help, const prometheus::Labels& labels,
           double amount) {
    prometheus::BuildGauge()
        .Name("gradmesh_" + name)
        .Help(help)
        .Register(registry_)
        .Add(labels)
        .Increment(amount);
  }

  std::vector<prometheus::MetricFamily> Collect() const { return registry_.Collect(); }

 private:
  prometheus::Registry registry_;
};

void AddGpu(const v1::WorkerInfo& worker, const v1::Gpu& gpu, Gauges& gauges) {
  const prometheus::Labels labels = {
      {"worker", worker.name()}, {"gpu", gpu.uuid()}, {"model", gpu.model()}};
  gauges.Add("gpu_memory_bytes", "The memory of a GPU.", labels, gpu.memory_bytes());
  if (gpu.has_used_memory_bytes()) {
    gauges.Add("gpu_used_memory_bytes", "What all processes hold of it.", labels,
               gpu.used_memory_bytes());
  }
  if (gpu.has_utilization()) {
    gauges.Add("gpu_utilization_ratio", "The share of time in which a kernel runs.", labels,
               gpu.utilization());
  }
}

void AddCluster(const StateMachine& state, Gauges& gauges) {
  std::map<int, int> jobs;
  for (const auto& [id, record] : state.jobs()) ++jobs[record.job().state()];
  for (int kind = v1::Job::QUEUED; kind <= v1::Job::State_MAX; ++kind) {
    gauges.Add("jobs", "Jobs by state.", {{"state", StateName(static_cast<v1::Job::State>(kind))}},
               jobs[kind]);
  }
  const std::vector<Vacancy> vacancies = state.Vacancies();
  int slots = 0;
  int free_slots = 0;
  for (const Vacancy& vacancy : vacancies) {
    slots += vacancy.worker->slots();
    free_slots += vacancy.free_slots;
    for (const v1::Gpu& gpu : vacancy.worker->gpus()) AddGpu(*vacancy.worker, gpu, gauges);
  }
  gauges.Add("workers", "Workers that have joined.", {}, vacancies.size());
  gauges.Add("slots", "Slots of all workers.", {{"state", "free"}}, free_slots);
  gauges.Add("slots", "Slots of all workers.", {{"state", "busy"}}, slots - free_slots);
}

void AddJob(const v1::Job& job, Gauges& gauges) {
  const v1::Progress& progress = job.progress();
  prometheus::Labels labels = {{"job_id", absl::StrCat(job.id())}, {"job_name", job.name()}};
  gauges.Add("job_step", "The latest step.", labels, progress.last_step().step());
  gauges.Add("job_loss", "The loss of the latest step.", labels, progress.last_step().loss());
  gauges.Add("job_rows_per_second", "Training rows a second, over the latest steps.", labels,
             progress.rows_per_second());
  gauges.Add("job_ranks", "The ranks of the latest attempt.", labels, job.workers_size());
  if (!job.checkpoints().empty()) {
    gauges.Add("job_checkpoint_step", "The step of the newest checkpoint.", labels,
               job.checkpoints().rbegin()->step());
  }
  if (progress.evaluations().empty()) return;
  for (const v1::EvalRecord::Entry& entry : progress.evaluations().rbegin()->metrics()) {
    labels["metric"] = entry.name();
    gauges.Add("job_evaluation", "The results of the latest evaluation.", labels, entry.value());
  }
}

class Collector final : public prometheus::Collectable {
 public:
  explicit Collector(const Coordinator& coordinator) : coordinator_(coordinator) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Gauges gauges;
    const int64_t oldest_end = absl::ToUnixSeconds(absl::Now() - kLinger);
    coordinator_.Inspect([&](const StateMachine& state) {
      AddCluster(state, gauges);
      for (const auto& [id, record] : state.jobs()) {
        const v1::Job& job = record.job();
        const bool is_recent = !HasEnded(job) || job.end_time().seconds() >= oldest_end;
        if (is_recent && job.progress().has_last_step()) AddJob(job, gauges);
      }
    });
    return gauges.Collect();
  }

 private:
  const Coordinator& coordinator_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Exporter>> Exporter::Start(const std::string& address,
                                                          const Coordinator& coordinator) {
  absl::Status refusal = absl::UnavailableError(
      absl::StrCat("cannot serve metrics on ", address,
                   "; it must be a HOST:PORT of this host that is not in use"));
  // A bare port would mean all interfaces.
  if (address.find(':') == std::string::npos) return refusal;
  try {
    return std::unique_ptr<Exporter>(new Exporter(address, coordinator));
  } catch (const std::exception&) {
    return refusal;
  }
}

Exporter::Exporter(const std::string& address, const Coordinator& coordinator)
    : collector_(std::make_shared<Collector>(coordinator)),
      exposer_(address),
      address_(absl::StrCat(address.substr(0, address.rfind(':') + 1),
                            exposer_.GetListeningPorts().at(0))) {
  exposer_.RegisterCollectable(collector_);
}

}  // namespace gradmesh::coordinator
