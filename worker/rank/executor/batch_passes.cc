#include "worker/rank/executor/batch_passes.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"
#include "worker/rank/ops/batch_exchange.h"

namespace gradmesh::rank {
namespace {

bool HasNonlinearBackward(const v1::Node& node) {
  return node.has_backward() && !ops::ArgumentOf(node, "is_linear").flag();
}

// Returns the nodes of `blocks` that the gradients of the values in `reached` flow through.
std::vector<int> NodesOnGradientPaths(const v1::Graph& graph, const std::vector<Block>& blocks,
                                      std::set<int> reached) {
  const auto has_gradient = [&](int value) {
    return reached.contains(value) && CanHaveGradient(graph.values(value).type());
  };
  std::vector<int> found;
  for (const Block& block : blocks | std::views::reverse) {
    for (const Instruction& instruction : block.instructions | std::views::reverse) {
      const v1::Node& node = graph.nodes(instruction.node);
      if (ops::Has(node, v1::Trait::STOPS_GRADIENT) ||
          std::ranges::none_of(node.results(), has_gradient)) {
        continue;
      }
      found.push_back(instruction.node);
      for (const int value : InputsOf(node)) reached.insert(value);
    }
  }
  return found;
}

// The losses and each stage have a backward pass of their own. A node that lies in several of them
// gets its gradient in terms, which is right only if its own backward pass is linear.
absl::Status CheckStagedGradients(const v1::Graph& graph, const Schedule& schedule) {
  if (std::ranges::none_of(graph.nodes(), HasNonlinearBackward)) return absl::OkStatus();
  std::set<int> losses;
  for (const v1::Objective& objective : graph.objectives()) losses.insert(objective.losses());
  const std::vector<int> first = NodesOnGradientPaths(graph, schedule.local_blocks, losses);
  std::set<int> seen(first.begin(), first.end());
  for (const Stage& stage : schedule.stages) {
    std::set<int> terms;
    for (const int n : stage.exchanges) {
      const v1::Node& exchange = graph.nodes(n);
      if (stage.differentiated.contains(exchange.results(0))) {
        terms.insert(exchange.arguments(0).value());
      }
    }
    for (const int n : NodesOnGradientPaths(graph, stage.gradient_blocks, terms)) {
      if (seen.insert(n).second || !HasNonlinearBackward(graph.nodes(n))) continue;
      return BadInput("the backward pass in ", PlaceOf(graph.nodes(n)),
                      " is not linear in the gradient, and micro-batches would give it that "
                      "gradient in parts, since the model mixes rows after it; run whole batches, "
                      "with no train.micro_batch_size and with rows of one length");
    }
  }
  return absl::OkStatus();
}

// Runs one Schedule on one batch, in stages if it must.
class ScheduleRunner {
 public:
  struct Options {
    bool training = false;
    uint64_t random_key = 0;
    // This is set if a backward pass follows.
    const LossSeeder* seeder = nullptr;
  };

  ScheduleRunner(ShardedModel& model, const Executable& executable, std::span<const Batch> batches,
                 Options options)
      : model_(model),
        executable_(executable),
        schedule_(executable.schedule),
        batches_(batches),
        options_(options),
        is_staged_(batches.size() > 1 && !schedule_.stages.empty()) {}

  // Computes all global values. It must precede Forward.
  absl::Status ForwardStages() {
    if (!is_staged_) return absl::OkStatus();
    if (has_backward()) GM_RETURN_IF_ERROR(CheckStagedGradients(executable_.graph(), schedule_));
    // Global nodes read only sizes from a micro-batch. But the gradients of a dummy batch are
    // discarded, so a real one serves if this rank has any.
    const auto real = std::ranges::find_if_not(batches_, &Batch::is_dummy);
    const Batch& any = real == batches_.end() ? batches_[0] : *real;
    for (const Stage& stage : schedule_.stages) {
      StageRecord& record = records_.emplace_back();
      GM_RETURN_IF_ERROR(Exchange(stage, record.exchanges));
      GM_ASSIGN_OR_RETURN(Tape tape, Run(stage.global_blocks, any, has_backward()));
      for (const int value : stage.results) given_[value] = tape.frame[value];
      if (has_backward()) record.tape.emplace(std::move(tape));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tape> Forward(const Batch& batch) {
    return Run(is_staged_ ? schedule_.local_blocks : schedule_.blocks, batch, has_backward());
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

  absl::StatusOr<Tape> Run(const std::vector<Block>& blocks, const Batch& batch, bool records) {
    return model_.Run(executable_, blocks,
                      {batch, options_.training, options_.random_key, options_.seeder}, records,
                      given_);
  }

  bool has_backward() const { return options_.seeder != nullptr; }
  int TermOf(int node) const { return executable_.graph().nodes(node).arguments(0).value(); }
  int TotalOf(int node) const { return executable_.graph().nodes(node).results(0); }

  absl::Status Exchange(const Stage& stage, std::vector<BatchExchange>& exchanges) {
    if (stage.exchanges.empty()) return absl::OkStatus();
    for (const int node : stage.exchanges) {
      exchanges.emplace_back(model_.context(), executable_.graph(), executable_.graph().nodes(node),
                             batches_);
    }
    std::vector<bool> is_taken;
    for (const Batch& batch : batches_) {
      GM_ASSIGN_OR_RETURN(const Tape tape, Run(stage.term_blocks, batch, /*records=*/false));
      for (size_t e = 0; e < exchanges.size(); ++e) {
        const c10::IValue& term = tape.frame[TermOf(stage.exchanges[e])];
        if (e == is_taken.size()) is_taken.push_back(term.isTensor());
        if (is_taken[e] != term.isTensor()) {
          return BadInput(
              "rows that differ in length run apart and take different sides of a branch, but ",
              PlaceOf(executable_.graph().nodes(stage.exchanges[e])),
              " needs them together; give the features a \"length\", or set data.mask_padding to "
              "false");
        }
        if (term.isTensor()) exchanges[e].Add(term.toTensor());
      }
    }
    for (size_t e = 0; e < exchanges.size(); ++e) {
      const int value = TotalOf(stage.exchanges[e]);
      const at::Tensor total = exchanges[e].Finish();
      const bool needs_gradient = has_backward() && stage.differentiated.contains(value);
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
      GM_ASSIGN_OR_RETURN(Tape tape, Run(stage.gradient_blocks, batches_[b], /*records=*/true));
      Gradients seeds;
      for (const size_t e : reached) {
        AddGradient(seeds, TermOf(stage.exchanges[e]), exchanges[e].GradientOf(b));
      }
      GM_RETURN_IF_ERROR(Backward(std::move(tape), std::move(seeds)));
    }
    return absl::OkStatus();
  }

  ShardedModel& model_;
  const Executable& executable_;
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

Gradients SeedsOf(const Tape& tape) {
  const auto& objectives = tape.executable.graph().objectives();
  Gradients seeds;
  for (int i = 0; i < objectives.size(); ++i) {
    const v1::Objective& objective = objectives[i];
    const at::Tensor weight =
        objective.has_sample_weight() ? tape.At(objective.sample_weight()) : at::Tensor();
    AddGradient(
        seeds, objective.losses(),
        tape.pass.LossGradient(i, tape.frame[objective.losses()].toTensor().sizes(), weight));
  }
  return seeds;
}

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
                          const LossSeeder& seeder, absl::FunctionRef<absl::Status(Tape&)> visit) {
  ScheduleRunner runner(model, model.training(), batches,
                        {.training = true, .random_key = random_key, .seeder = &seeder});
  GM_RETURN_IF_ERROR(runner.ForwardStages());
  for (const Batch& batch : batches) {
    GM_ASSIGN_OR_RETURN(Tape tape, runner.Forward(batch));
    model.AddBufferUpdates(tape);
    GM_RETURN_IF_ERROR(visit(tape));
    Gradients seeds = SeedsOf(tape);
    GM_RETURN_IF_ERROR(runner.Backward(std::move(tape), std::move(seeds)));
  }
  return runner.BackwardStages();
}

}  // namespace gradmesh::rank
