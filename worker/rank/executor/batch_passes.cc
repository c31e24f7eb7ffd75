#include "worker/rank/executor/batch_passes.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "worker/rank/ops/batch_exchange.h"

namespace gradmesh::rank {
namespace {

// Runs one Schedule on one batch, in stages if it must.
class ScheduleRunner {
 public:
  struct Options {
    bool training = false;
    uint64_t random_key = 0;
    bool has_backward = false;
  };

  ScheduleRunner(ShardedModel& model, const Schedule& schedule, std::span<const Batch> batches,
                 Options options)
      : model_(model),
        schedule_(schedule),
        batches_(batches),
        options_(options),
        is_staged_(batches.size() > 1 && !schedule.stages.empty()) {}

  // Computes all global values. It must precede Forward.
  absl::Status ForwardStages() {
    if (!is_staged_) return absl::OkStatus();
    // Global nodes read only sizes from a micro-batch. But the gradients of a dummy batch are
    // discarded, so a real one serves if this rank has any.
    const auto real = std::ranges::find_if_not(batches_, &Batch::is_dummy);
    const Batch& any = real == batches_.end() ? batches_[0] : *real;
    for (const Stage& stage : schedule_.stages) {
      StageRecord& record = records_.emplace_back();
      GM_RETURN_IF_ERROR(Exchange(stage, record.exchanges));
      GM_ASSIGN_OR_RETURN(Tape tape, Run(stage.global_blocks, any, options_.has_backward));
      for (const int value : stage.results) given_[value] = tape.frame[value];
      if (options_.has_backward) record.tape.emplace(std::move(tape));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tape> Forward(const Batch& batch) {
    return Run(is_staged_ ? schedule_.local_blocks : schedule_.blocks, batch,
               options_.has_backward);
  }

  // Runs one micro-batch backward, as far as the variables and the global values.
  absl::Status Backward(Tape tape, Gradients seeds) {
    const Batch& batch = tape.pass.batch;
    const bool ends_step = !is_staged_ && &batch == &batches_.back();
    GM_RETURN_IF_ERROR(model_.Backward(std::move(tape), seeds, ends_step));
    // A dummy batch's gradients are zeros and not absent, so that all ranks take the same path.
    for (const auto& [value, gradient] : seeds) {
      if (!given_.contains(value)) continue;
      AddGradient(gradients_, value,
                  batch.is_dummy() ? gradient.new_zeros(gradient.sizes()) : gradient);
    }
    return absl::OkStatus();
  }

  // Carries the gradients of the global values back through the stages. Only later stages and the
  // losses read a stage's results, so their gradients are complete by the time of its turn.
  absl::Status BackwardStages() {
    if (!is_staged_) return absl::OkStatus();
    for (; !records_.empty(); records_.pop_back()) {
      StageRecord& record = records_.back();
      GM_RETURN_IF_ERROR(model_.Backward(*std::move(record.tape), gradients_, /*ends_step=*/false));
      GM_RETURN_IF_ERROR(BackwardTerms(schedule_.stages[records_.size() - 1], record.exchanges));
    }
    return model_.ReduceAllGradients();
  }

 private:
  struct StageRecord {
    // The exchanges are in the order of Stage.exchanges.
    std::vector<BatchExchange> exchanges;
    std::optional<Tape> tape;
  };

  absl::StatusOr<Tape> Run(const std::vector<Block>& blocks, const Batch& batch,
                           bool has_backward) {
    return model_.Run(blocks, {batch, options_.training, options_.random_key}, has_backward,
                      given_);
  }

  int TermOf(int node) const { return model_.graph().nodes(node).arguments(0).value(); }
  int TotalOf(int node) const { return model_.graph().nodes(node).results(0); }

  absl::Status Exchange(const Stage& stage, std::vector<BatchExchange>& exchanges) {
    if (stage.exchanges.empty()) return absl::OkStatus();
    for (const int node : stage.exchanges) {
      exchanges.emplace_back(model_.context(), model_.graph(), model_.graph().nodes(node),
                             batches_);
    }
    for (const Batch& batch : batches_) {
      GM_ASSIGN_OR_RETURN(const Tape tape, Run(stage.term_blocks, batch, /*has_backward=*/false));
      for (size_t e = 0; e < exchanges.size(); ++e) {
        const c10::IValue& term = tape.frame[TermOf(stage.exchanges[e])];
        if (term.isTensor()) exchanges[e].Add(term.toTensor());
      }
    }
    for (size_t e = 0; e < exchanges.size(); ++e) {
      const int value = TotalOf(stage.exchanges[e]);
      const at::Tensor total = exchanges[e].Finish();
      const bool needs_gradient = options_.has_backward && stage.differentiated.contains(value);
      given_[value] = {};
      if (total.defined()) given_[value] = total.detach().requires_grad_(needs_gradient);
    }
    return absl::OkStatus();
  }

  // Runs each micro-batch again as far as the stage's terms, and backward from those.
  absl::Status BackwardTerms(const Stage& stage, std::vector<BatchExchange>& exchanges) {
    std::vector<size_t> reached;
    for (size_t e = 0; e < exchanges.size(); ++e) {
      const auto gradient = gradients_.extract(TotalOf(stage.exchanges[e]));
      if (gradient.empty()) continue;
      exchanges[e].SumGradients(gradient.mapped());
      reached.push_back(e);
    }
    for (size_t b = 0; b < batches_.size() && !reached.empty(); ++b) {
      GM_ASSIGN_OR_RETURN(Tape tape,
                          Run(stage.gradient_blocks, batches_[b], /*has_backward=*/true));
      Gradients seeds;
      for (const size_t e : reached) {
        AddGradient(seeds, TermOf(stage.exchanges[e]), exchanges[e].GradientOf(b));
      }
      GM_RETURN_IF_ERROR(Backward(std::move(tape), std::move(seeds)));
    }
    return absl::OkStatus();
  }

  ShardedModel& model_;
  const Schedule& schedule_;
  const std::span<const Batch> batches_;
  const Options options_;
  const bool is_staged_;
  std::vector<StageRecord> records_;
  // These two hold the totals and the results of the stages, and this rank's partial gradients of
  // them.
  GivenValues given_;
  Gradients gradients_;
};

absl::Status VisitMicroBatches(ScheduleRunner runner, std::span<const Batch> batches,
                               TapeVisitor visit) {
  GM_RETURN_IF_ERROR(runner.ForwardStages());
  for (const Batch& batch : batches) {
    GM_ASSIGN_OR_RETURN(const Tape tape, runner.Forward(batch));
    GM_RETURN_IF_ERROR(visit(tape));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status EvaluateBatch(ShardedModel& model, std::span<const Batch> batches, TapeVisitor visit) {
  return VisitMicroBatches({model, model.evaluation(), batches, {}}, batches, visit);
}

absl::Status CountBatch(ShardedModel& model, std::span<const Batch> batches, uint64_t random_key,
                        TapeVisitor visit) {
  return VisitMicroBatches(
      {model, model.counting(), batches, {.training = true, .random_key = random_key}}, batches,
      visit);
}

absl::Status TrainOnBatch(ShardedModel& model, std::span<const Batch> batches, uint64_t random_key,
                          absl::FunctionRef<absl::StatusOr<Gradients>(Tape&)> seed) {
  ScheduleRunner runner(model, model.training(), batches,
                        {.training = true, .random_key = random_key, .has_backward = true});
  GM_RETURN_IF_ERROR(runner.ForwardStages());
  for (const Batch& batch : batches) {
    GM_ASSIGN_OR_RETURN(Tape tape, runner.Forward(batch));
    model.AddBufferUpdates(tape);
    GM_ASSIGN_OR_RETURN(Gradients seeds, seed(tape));
    GM_RETURN_IF_ERROR(runner.Backward(std::move(tape), std::move(seeds)));
  }
  return runner.BackwardStages();
}

}  // namespace gradmesh::rank
