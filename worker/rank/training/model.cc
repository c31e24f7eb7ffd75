#include "worker/rank/training/model.h"

#include <algorithm>

#include "ATen/core/grad_mode.h"
#include "c10/core/AutogradState.h"
#include "common/base/status.h"
#include "common/lowering/tensor_parallel.h"
#include "common/program/analysis.h"
#include "torch/csrc/autograd/autograd.h"

namespace gradmesh::rank {
namespace {

std::unique_ptr<Shard> MakeShard(const v1::Variable& variable, const v1::VariablePlan& layout,
                                 const Site& site) {
  switch (layout.use()) {
    case v1::VariablePlan::ROUTE:
      return std::make_unique<Table>(variable, layout, site);
    case v1::VariablePlan::GATHER:
      return std::make_unique<GatheredShard>(variable, layout, site);
    default:
      if (layout.split_slots()) return std::make_unique<SplitSlotsShard>(variable, layout, site);
      return std::make_unique<DenseShard>(variable, layout, site);
  }
}

bool NeedsGradient(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().requires_grad();
}

// A leaf that the outputs do not depend on gets a tensor that is not defined.
std::vector<at::Tensor> Differentiate(std::map<int, at::Tensor> outputs, Gradients& gradients,
                                      const std::vector<at::Tensor>& leaves) {
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> seeds;
  for (auto& [value, output] : outputs) {
    auto seed = gradients.extract(value);
    if (seed.empty()) continue;
    roots.push_back(std::move(output));
    seeds.push_back(std::move(seed.mapped()));
  }
  if (roots.empty() || leaves.empty()) return std::vector<at::Tensor>(leaves.size());
  return torch::autograd::grad(roots, leaves, seeds, /*retain_graph=*/false, /*create_graph=*/false,
                               /*allow_unused=*/true);
}

}  // namespace

Model::Model(const v1::Program& program, const Site& site)
    : program_(Distribute(program, site.plan()).program),
      site_(site),
      training_blocks_(Lower(program_, site.plan(), TrainingResults(graph()))),
      evaluation_blocks_(Lower(program_, site.plan(), EvaluationResults(graph()))),
      counting_blocks_(Lower(program_, site.plan(), DivisorResults(graph()))) {
  for (int i = 0; i < program_.variables_size(); ++i) {
    shards_.push_back(MakeShard(program_.variables(i), site.plan().variables(i), site));
  }
  for (const int variable : VariableOfValues(program_)) {
    by_value_.push_back(variable < 0 ? nullptr : shards_[variable].get());
    dense_.push_back(dynamic_cast<DenseShard*>(by_value_.back()));
  }
  for (const v1::Node& node : graph().nodes()) {
    if (node.results().empty()) continue;
    const v1::Value& result = graph().values(node.results(0));
    if (!result.has_group_rows() && !result.has_split_dimension()) continue;
    for (const int value : InputsOf(node)) see_group_rows_.insert(value);
  }
}

absl::StatusOr<std::unique_ptr<Model>> Model::Create(const v1::Program& program, const Site& site) {
  // Keeps backward on this thread on any device, so that collectives stay in order.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  std::unique_ptr<Model> model(new Model(program, site));
  GM_ASSIGN_OR_RETURN(model->interpreter_,
                      Interpreter::Create(model->graph(), site, model->by_value_));
  return model;
}

absl::StatusOr<Tape> Model::Run(const std::vector<Block>& blocks, Pass pass) {
  const at::AutoGradMode mode(pass.training);
  Tape tape = {.frame = Frame(program_.graph().values_size()), .is_filler = pass.batch.is_filler()};
  site_.device().WaitFor(pass.batch.staged);
  for (const auto& [value, feed] : pass.batch.feeds) tape.frame[value] = feed.tensor;

  for (const Block& block : blocks) {
    Tape::OfBlock& record = tape.blocks.emplace_back();
    for (const int value : block.inputs) {
      if (NeedsGradient(tape.frame[value])) record.inputs[value] = tape.frame[value].toTensor();
    }
    GM_RETURN_IF_ERROR(Acquire(block));
    for (const int value : block.variables) tape.frame[value] = dense_[value]->leaf();
    GM_RETURN_IF_ERROR(interpreter_->Run(block.instructions, pass, tape.frame));
    record.table_leaves = std::exchange(pass.table_leaves, {});
    DetachOutputs(block, tape.frame, record);
    // The backward pass starts with the last block.
    if (!pass.training || &block != &blocks.back()) Release(block);
  }
  return tape;
}

absl::Status Model::Backward(Tape tape, Gradients gradients, bool ends_step) {
  tape.frame.clear();
  for (int64_t b = std::ssize(training_blocks_) - 1; b >= 0; --b) {
    const Block& block = training_blocks_[b];
    GM_RETURN_IF_ERROR(BackwardBlock(block, std::move(tape.blocks[b]), tape.is_filler, gradients));
    if (ends_step) GM_RETURN_IF_ERROR(SumBuckets(block));
  }
  return site_.world().FinishSums(site_.device().stream());
}

absl::Status Model::Acquire(const Block& block) {
  for (const int value : block.variables) GM_RETURN_IF_ERROR(dense_[value]->Acquire());
  return absl::OkStatus();
}

void Model::Release(const Block& block) {
  for (const int value : block.variables) dense_[value]->Release();
}

void Model::DetachOutputs(const Block& block, Frame& frame, Tape::OfBlock& record) const {
  for (const int value : block.outputs) {
    if (!frame[value].isTensor()) continue;
    at::Tensor output = frame[value].toTensor();
    // A view of a variable must outlive the variable's release.
    const auto is_viewed = [&](int variable) {
      return output.is_alias_of(dense_[variable]->leaf());
    };
    if (std::ranges::any_of(block.variables, is_viewed)) output = output.clone();
    frame[value] = output.detach().requires_grad_(output.requires_grad());
    if (output.requires_grad()) record.outputs[value] = std::move(output);
  }
}

absl::Status Model::BackwardBlock(const Block& block, Tape::OfBlock record, bool is_filler,
                                  Gradients& gradients) {
  std::vector<int> trained;
  std::vector<at::Tensor> leaves;
  leaves.reserve(record.inputs.size() + block.variables.size() + record.table_leaves.size());
  for (const auto& [value, leaf] : record.inputs) leaves.push_back(leaf);
  for (const int value : block.variables) {
    if (!dense_[value]->variable().trainable()) continue;
    trained.push_back(value);
    leaves.push_back(dense_[value]->leaf());
  }
  for (const TableLeaf& read : record.table_leaves) leaves.push_back(read.leaf);

  GM_RETURN_IF_ERROR(Acquire(block));
  std::vector<at::Tensor> found = Differentiate(std::move(record.outputs), gradients, leaves);
  Release(block);

  auto next = std::make_move_iterator(found.begin());
  for (const auto& [value, leaf] : record.inputs) {
    const at::Tensor gradient = *next++;
    if (!gradient.defined()) continue;
    const auto [entry, is_new] = gradients.try_emplace(value, gradient);
    if (!is_new) entry->second = entry->second.add(gradient);
  }
  for (const int value : trained) {
    at::Tensor gradient = *next++;
    // That of a filler is zero, unless zero met an infinity on the way.
    if (is_filler && !see_group_rows_.contains(value)) gradient.reset();
    GM_RETURN_IF_ERROR(dense_[value]->AddGradient(std::move(gradient)));
  }
  for (TableLeaf& read : record.table_leaves) {
    const at::Tensor gradient = *next++;
    GM_RETURN_IF_ERROR(read.table->AddGradient(
        std::move(read.reading),
        gradient.defined() ? gradient : site_.device().Zeros(read.leaf.sizes()), read.frozen_row));
  }
  return absl::OkStatus();
}

absl::Status Model::SumBuckets(const Block& block) {
  if (site_.world().size() == 1) return absl::OkStatus();
  for (const std::vector<int>& variables : block.buckets) {
    std::vector<DenseShard*> replicas;
    replicas.reserve(variables.size());
    for (const int variable : variables) {
      replicas.push_back(static_cast<DenseShard*>(shards_[variable].get()));
    }
    // After the first block there is no more backward pass to run beside.
    const bool in_background = &block != &training_blocks_.front();
    GM_RETURN_IF_ERROR(Bucket(replicas).Sum(site_, in_background));
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::rank
