#include <sys/resource.h>

#include <chrono>

#include <deque>
#include "absl/log/absl_log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/length.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"
#include "gradmesh/v1/model.pb.h"
#include "re2/re2.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/feed/batch_reader.h"
#include "worker/rank/feed/prefetcher.h"
#include "worker/rank/tasks.h"
#include "worker/rank/training/early_stopping.h"
#include "worker/rank/training/trainer.h"
#include "worker/rank/variables/weights_file.h"

namespace gradmesh::rank {
namespace {

using Clock = std::chrono::steady_clock;

// Losses are read this much later, so that a GPU has work while the host waits for one.
constexpr size_t kStepsAheadOfGpu = 2;

int64_t PeakMemory() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

// Takes all the steps and evaluations of a job.
class Loop {
 public:
  Loop(const v1::Task& task, const Site& site, Trainer& trainer,
       const std::function<void(const v1::Record&)>& report, v1::RankSummary& summary)
      : task_(task), site_(site), trainer_(trainer), report_(report), summary_(summary) {}

  absl::Status Run(const BatchReader& train, const BatchReader& eval) {
    const v1::JobSpec& spec = task_.spec();
    const int64_t steps = TotalSteps(spec, task_.train().data());
    const int64_t interval =
        spec.eval().has_every_steps() ? spec.eval().every_steps() : train.batches_per_epoch();
    EarlyStopping stopping(spec.train().early_stopping(), trainer_.shards());
    Prefetcher<std::vector<Batch>> batches({0, steps}, kBatchesAhead,
                                           [&](int64_t number) { return train.Read(number); });
    last_end_ = Clock::now();
    while (step_ < steps) {
      ++step_;
      GM_RETURN_IF_ERROR(Step(batches.Next(), CeilDiv(step_, train.batches_per_epoch())));
      const bool evaluates =
          eval.batches_per_epoch() > 0 && (step_ % interval == 0 || step_ == steps);
      const bool runs_ahead = site_.device().gpu() && !evaluates && step_ < steps;
      GM_RETURN_IF_ERROR(ReportSteps(runs_ahead ? kStepsAheadOfGpu : 0));
      if (!evaluates) continue;
      GM_ASSIGN_OR_RETURN(const v1::EvalRecord evaluation, Evaluate(eval));
      if (spec.train().has_early_stopping() && stopping.Observe(evaluation)) break;
    }
    // The last evaluation is always that of the model.
    return stopping.RestoreBest() ? Evaluate(eval).status() : absl::OkStatus();
  }

 private:
  absl::Status Step(const std::vector<Batch>& batches, int64_t epoch) {
    const int64_t sent_before = site_.bytes_sent();
    GM_ASSIGN_OR_RETURN(PendingLoss loss, trainer_.Step(batches, step_));
    summary_.set_bytes_sent(summary_.bytes_sent() + site_.bytes_sent() - sent_before);
    for (const Batch& batch : batches) summary_.set_rows(summary_.rows() + batch.share.size());

    v1::Record record;
    record.mutable_step()->set_step(step_);
    record.mutable_step()->set_epoch(epoch);
    record.mutable_step()->set_rows(batches[0].global_rows);
    unreported_.emplace_back(std::move(record), std::move(loss));
    return absl::OkStatus();
  }

  absl::Status ReportSteps(size_t all_but) {
    for (; unreported_.size() > all_but; unreported_.pop_front()) {
      auto& [record, pending] = unreported_.front();
      GM_ASSIGN_OR_RETURN(const double loss, pending.Read());
      const Clock::time_point end = Clock::now();
      record.mutable_step()->set_loss(loss);
      record.mutable_step()->set_seconds(
          std::chrono::duration<double>(end - std::exchange(last_end_, end)).count());
      report_(record);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::EvalRecord> Evaluate(const BatchReader& reader) {
    v1::Record record;
    GM_ASSIGN_OR_RETURN(*record.mutable_eval(), trainer_.Evaluate(reader, step_));
    report_(record);
    return record.eval();
  }

  const v1::Task& task_;
  const Site& site_;
  Trainer& trainer_;
  const std::function<void(const v1::Record&)>& report_;
  v1::RankSummary& summary_;
  int64_t step_ = 0;
  Clock::time_point last_end_;
  std::deque<std::pair<v1::Record, PendingLoss>> unreported_;
};

// All of a model but its weights.
absl::Status SaveDescription(FileSystem& files, const v1::Task& task) {
  const auto write = [&](std::string_view name, std::string_view contents) {
    return WriteFile(files, JoinPath(task.directory(), name), contents);
  };
  v1::ModelManifest manifest;
  manifest.set_version(kModelVersion);
  *manifest.mutable_job() = task.spec();
  *manifest.mutable_data() = task.train().data();
  manifest.mutable_data()->clear_directory();
  GM_RETURN_IF_ERROR(write(job_files::kModelManifest, ToJson(manifest)));
  GM_RETURN_IF_ERROR(write(job_files::kProgram, task.train().program().SerializeAsString()));
  GM_ASSIGN_OR_RETURN(
      const std::string vocabularies,
      ReadFile(files, JoinPath(task.train().data().directory(), job_files::kVocabularies),
               INT64_MAX));
  return write(job_files::kVocabularies, vocabularies);
}

absl::StatusOr<v1::RankSummary> TrainAt(const Site& site, FileSystem& files, const v1::Task& task,
                                        const std::function<void(const v1::Record&)>& report) {
  v1::RankSummary summary;
  summary.set_rank(site.rank());
  summary.set_idle_memory_bytes(PeakMemory());
  GM_ASSIGN_OR_RETURN(const auto trainer, Trainer::Create(files, task, site));
  for (const auto& shard : trainer->shards()) {
    ABSL_LOG(INFO) << "holding " << FormatShape(shard->box().shape) << " of "
                   << Quoted(shard->variable().name()) << " "
                   << FormatShape(shard->variable().shape());
    v1::RankSummary::Shard& entry = *summary.add_shards();
    entry.set_variable(shard->variable().name());
    entry.mutable_offset()->Assign(shard->box().offset.begin(), shard->box().offset.end());
    entry.mutable_shape()->Assign(shard->values().sizes().begin(), shard->values().sizes().end());
  }
  // First, because the cache that it reads may be cleared during a long run.
  if (site.rank() == 0) GM_RETURN_IF_ERROR(SaveDescription(files, task));
  GM_ASSIGN_OR_RETURN(const BatchReader train, BatchReader::Open(files, task, data::kTrain, site));
  GM_ASSIGN_OR_RETURN(const BatchReader eval, BatchReader::Open(files, task, data::kEval, site));
  GM_RETURN_IF_ERROR(Loop(task, site, *trainer, report, summary).Run(train, eval));
  GM_RETURN_IF_ERROR(
      SaveWeights(files, JoinPath(task.directory(), job_files::kWeights), site, trainer->shards()));
  summary.set_peak_memory_bytes(PeakMemory());
  return summary;
}

absl::Status ExplainOutOfMemory(const absl::Status& status, const v1::Task& task, int rank,
                                const Gpu::Memory& memory) {
  static const LazyRE2 request = {R"(Tried to allocate ([\d.]+ \w+))"};
  std::string asked = "more";
  RE2::PartialMatch(status.message(), *request, &asked);
  return absl::ResourceExhaustedError(absl::StrCat(
      "rank ", rank, " ran out of memory on ", task.gpus(0), ": it asked for ", asked,
      " when its tensors had reached ", FormatBytes(memory.peak_tensors), " of the GPU's ",
      FormatBytes(memory.total), ", of which ", FormatBytes(memory.free),
      " is free. Lower train.micro_batch_size (it ran ",
      Counted(task.train().plan().micro_batch_rows() > 0 ? task.train().plan().micro_batch_rows()
                                                         : task.train().plan().batch_rows(rank),
              "row"),
      " at once), use more ranks, or state a smaller resources.device_memory so that the planner "
      "splits more"));
}

}  // namespace

absl::StatusOr<v1::RankSummary> Train(FileSystem& files, const v1::Task& task,
                                      comm::Communicator& hosts,
                                      const std::function<void(const v1::Record&)>& report) {
  const v1::Plan& plan = task.train().plan();
  std::unique_ptr<Gpu> gpu;
  if (plan.device() == v1::CUDA) {
    GM_ASSIGN_OR_RETURN(gpu, Gpu::Open());
  }
  const Device device = gpu ? Device::On(*gpu, plan.threads(), task.spec().train().tf32())
                            : Device::Cpu(plan.threads());
  GM_ASSIGN_OR_RETURN(Site site, Site::Join(plan, device, hosts));
  absl::StatusOr<v1::RankSummary> summary =
      Guarded([&] { return TrainAt(site, files, task, report); });
  if (gpu && IsOutOfDeviceMemory(summary.status())) {
    return ExplainOutOfMemory(summary.status(), task, site.rank(), gpu->memory());
  }
  GM_RETURN_IF_ERROR(summary.status());
  if (gpu) {
    summary->set_gpu(task.gpus(0));
    summary->set_peak_device_memory_bytes(gpu->memory().peak_tensors);
  }
  GM_RETURN_IF_ERROR(site.Leave());
  return summary;
}

}  // namespace gradmesh::rank
