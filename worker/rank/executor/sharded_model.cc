#include "worker/rank/executor/sharded_model.h"

#include <algorithm>
#include <ranges>

#include "ATen/core/grad_mode.h"
#include "c10/core/AutogradState.h"
#include "common/base/status.h"
#include "common/compiler/ir/analysis.h"
#include "torch/csrc/autograd/autograd.h"
#include "worker/rank/parameters/fsdp_shard.h"
#include "worker/rank/parameters/gradient_bucket.h"
#include "worker/rank/parameters/zero1_shard.h"

namespace gradmesh::rank {
namespace {

std::unique_ptr<Shard> MakeShard(const v1::Variable& variable, const v1::VariablePlan& layout,
                                 const RankContext& context, at::ScalarType type) {
  switch (layout.use()) {
    case v1::VariablePlan::ROUTE:
      return std::make_unique<EmbeddingTable>(variable, layout, context);
    case v1::VariablePlan::GATHER:
      return std::make_unique<FsdpShard>(variable, layout, context, type);
    default:
      if (layout.split_slots()) {
        return std::make_unique<Zero1Shard>(variable, layout, context, type);
      }
      return std::make_unique<DenseShard>(variable, layout, context, type);
  }
}

// Returns the values that are combined with other ranks' rows under tensor parallelism, and the
// values without rows that those are computed from.
std::set<int> FindUsersOfGroupRows(const v1::Graph& graph) {
  std::set<int> found;
  for (const v1::Node& node : graph.nodes() | std::views::reverse) {
    const auto sees = [&](int result) {
      const v1::Value& value = graph.values(result);
      return value.has_group_rows() || (!value.has_row_dimension() && found.contains(result));
    };
    if (std::ranges::none_of(node.results(), sees)) continue;
    for (const int value : InputsOf(node)) found.insert(value);
  }
  return found;
}

bool IsDifferentiated(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().requires_grad();
}

// Runs autograd from a block's outputs to its leaves, and removes the outputs' entries from
// `gradients`. A leaf that the outputs do not depend on gets an undefined tensor.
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

Tape StartTape(const Executable& executable, Pass pass, const GivenValues& given) {
  Tape tape = {executable, std::move(pass), Frame(executable.graph().values_size())};
  for (const auto& [value, feed] : tape.pass.batch.feeds) tape.frame[value] = feed.tensor;
  for (const auto& [value, known] : given) tape.frame[value] = known;
  return tape;
}

Batch GlobalBatchOf(const Batch& batch) {
  const Range all = {0, batch.global_rows};
  return {.global_rows = batch.global_rows,
          .share = all,
          .group = all,
          .evaluation_key = batch.evaluation_key,
          .data = batch.data};
}

}  // namespace

void AddGradient(Gradients& gradients, int value, const at::Tensor& term) {
  const auto [entry, is_new] = gradients.try_emplace(value, term);
  if (!is_new) entry->second = entry->second.add(term);
}

ShardedModel::ShardedModel(const v1::Program& program, const v1::TrainSpec& train,
                           const RankContext& context)
    : context_(context), counting_{Specialize(program, context.plan(), train)} {
  const v1::Program& specialized = counting_.program;
  const bool on_cpu = context.device().gpu() == nullptr;
  training_.program = Compile(specialized, train, {.in_training = true, .on_cpu = on_cpu});
  evaluation_.program = Compile(specialized, train, {.in_training = false, .on_cpu = on_cpu});
  std::map<std::string_view, v1::DataType> types;
  for (const v1::Value& value : graph().values()) types[value.variable()] = value.type();
  for (int i = 0; i < specialized.variables_size(); ++i) {
    const v1::Variable& variable = specialized.variables(i);
    const auto seen_as = types.try_emplace(variable.name(), variable.type()).first->second;
    shards_.push_back(
        MakeShard(variable, context.plan().variables(i), context, ToScalarType(seen_as)));
  }
  for (const int variable : VariableOfValues(specialized)) {
    by_value_.push_back(variable < 0 ? nullptr : shards_[variable].get());
    dense_.push_back(dynamic_cast<DenseShard*>(by_value_.back()));
  }
  for (const int value : FindUsersOfGroupRows(graph())) uses_group_rows_.insert(by_value_[value]);
}

absl::StatusOr<std::unique_ptr<ShardedModel>> ShardedModel::Create(const v1::Program& program,
                                                                   const v1::TrainSpec& train,
                                                                   const RankContext& context) {
  // The backward pass must stay on this thread on any device, so that collectives keep their order.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  std::unique_ptr<ShardedModel> model(new ShardedModel(program, train, context));
  GM_RETURN_IF_ERROR(model->Prepare(model->counting_, DivisorResults(model->graph())));
  GM_RETURN_IF_ERROR(model->Prepare(model->training_, TrainingResults(model->training_.graph())));
  GM_RETURN_IF_ERROR(
      model->Prepare(model->evaluation_, EvaluationResults(model->evaluation_.graph())));
  return model;
}

absl::Status ShardedModel::Prepare(Executable& executable, const RequestedValues& wanted) {
  by_value_.resize(std::max<size_t>(by_value_.size(), executable.graph().values_size()));
  dense_.resize(by_value_.size());
  executable.schedule = LowerInStages(executable.program, context_.plan(), wanted);
  GM_ASSIGN_OR_RETURN(executable.interpreter,
                      Interpreter::Create(executable.program, context_, by_value_));
  return absl::OkStatus();
}

absl::StatusOr<Tape> ShardedModel::Run(const Executable& executable, std::span<const Block> blocks,
                                       Pass pass, bool has_backward, const GivenValues& given) {
  const at::AutoGradMode mode(has_backward);
  context_.device().WaitFor(pass.batch.staged);
  global_batch_ = GlobalBatchOf(pass.batch);
  Tape tape = StartTape(executable, std::move(pass), given);
  tape.blocks = blocks;
  for (const Block& block : blocks) {
    const Block* next = &block == &blocks.back() ? nullptr : &block + 1;
    GM_RETURN_IF_ERROR(Acquire(block, next));
    GM_ASSIGN_OR_RETURN(Tape::BlockRecord record, RunBlock(block, tape));
    // The backward pass starts with the last block, so that block keeps its weights and
    // activations.
    if (next != nullptr || !has_backward) Release(block, next);
    if (next != nullptr && context_.plan().recomputes()) record = {std::move(record.inputs)};
    if (has_backward) tape.records.push_back(std::move(record));
  }
  return tape;
}

void ShardedModel::AddBufferUpdates(Tape& tape) const {
  for (const v1::Graph::Update& update : graph().updates()) {
    tape.pass.updates.push_back({by_value_[update.variable()], tape.At(update.result())});
  }
}

absl::Status ShardedModel::Backward(Tape tape, Gradients& gradients, bool ends_step) {
  tape.frame.clear();
  for (int64_t b = std::ssize(tape.blocks) - 1; b >= 0; --b) {
    const Block& block = tape.blocks[b];
    const Block* next = b == 0 ? nullptr : &block - 1;
    GM_RETURN_IF_ERROR(Acquire(block, next));
    if (context_.plan().recomputes() && &block != &tape.blocks.back()) {
      GM_RETURN_IF_ERROR(Recompute(block, tape, tape.records[b]));
    }
    GM_RETURN_IF_ERROR(
        BackwardBlock(block, next, std::move(tape.records[b]), tape.pass.batch, gradients));
    // After the first block, no work is left to overlap an all-reduce with.
    if (ends_step) GM_RETURN_IF_ERROR(ReduceGradients(block, /*in_background=*/b > 0));
  }
  return context_.world().FinishStarted(context_.device().stream());
}

absl::Status ShardedModel::ReduceAllGradients() {
  for (const Block& block : training_.schedule.blocks) {
    GM_RETURN_IF_ERROR(ReduceGradients(block, /*in_background=*/true));
  }
  return context_.world().FinishStarted(context_.device().stream());
}

absl::Status ShardedModel::Acquire(const Block& block, const Block* next) {
  for (const int value : block.variables) GM_RETURN_IF_ERROR(dense_[value]->Prefetch());
  for (const int value : block.variables) GM_RETURN_IF_ERROR(dense_[value]->Acquire());
  if (next == nullptr) return absl::OkStatus();
  for (const int value : next->variables) GM_RETURN_IF_ERROR(dense_[value]->Prefetch());
  return absl::OkStatus();
}

void ShardedModel::Release(const Block& block, const Block* next) {
  for (const int value : block.variables) {
    if (next == nullptr || std::ranges::count(next->variables, value) == 0) {
      dense_[value]->Release();
    }
  }
}

absl::StatusOr<Tape::BlockRecord> ShardedModel::RunBlock(const Block& block, Tape& tape) const {
  Frame& frame = tape.frame;
  Tape::BlockRecord record;
  for (const int value : block.inputs) record.inputs[value] = frame[value];
  for (const int value : block.variables) frame[value] = dense_[value]->leaf();
  GM_RETURN_IF_ERROR(RunInstructions(block.instructions, tape));
  record.table_leaves = std::exchange(tape.pass.table_leaves, {});
  DetachOutputs(block, frame, record);
  return record;
}

absl::Status ShardedModel::RunInstructions(std::span<const Instruction> rest, Tape& tape) const {
  const Interpreter& interpreter = *tape.executable.interpreter;
  Pass& pass = tape.pass;
  const auto is_global = [&](const Instruction& each) {
    return tape.executable.graph().nodes(each.node).is_global();
  };
  while (!rest.empty()) {
    const std::span<const Instruction> local(rest.begin(), std::ranges::find_if(rest, is_global));
    GM_RETURN_IF_ERROR(interpreter.Run(local, pass, tape.frame));
    rest = rest.subspan(local.size());
    const std::span<const Instruction> global(rest.begin(),
                                              std::ranges::find_if_not(rest, is_global));
    Pass global_pass = {global_batch_,
                        pass.training,
                        pass.random_key,
                        pass.seeder,
                        std::move(pass.table_leaves),
                        std::move(pass.updates)};
    GM_RETURN_IF_ERROR(interpreter.Run(global, global_pass, tape.frame));
    pass.table_leaves = std::move(global_pass.table_leaves);
    pass.updates = std::move(global_pass.updates);
    rest = rest.subspan(global.size());
  }
  return absl::OkStatus();
}

// Activation checkpointing: runs a block's forward pass again from its saved inputs. Dropout gets
// the same masks, and this pass's buffer updates are dropped.
absl::Status ShardedModel::Recompute(const Block& block, const Tape& first,
                                     Tape::BlockRecord& record) const {
  const at::AutoGradMode mode(true);
  const Pass& pass = first.pass;
  Tape tape = StartTape(first.executable, {pass.batch, pass.training, pass.random_key, pass.seeder},
                        record.inputs);
  GM_ASSIGN_OR_RETURN(record, RunBlock(block, tape));
  return absl::OkStatus();
}

void ShardedModel::DetachOutputs(const Block& block, Frame& frame,
                                 Tape::BlockRecord& record) const {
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

absl::Status ShardedModel::BackwardBlock(const Block& block, const Block* next,
                                         Tape::BlockRecord record, const Batch& batch,
                                         Gradients& gradients) {
  std::erase_if(record.inputs, [](const auto& input) { return !IsDifferentiated(input.second); });
  std::vector<int> trained;
  std::vector<at::Tensor> leaves;
  leaves.reserve(record.inputs.size() + block.variables.size() + record.table_leaves.size());
  for (const auto& [value, leaf] : record.inputs) leaves.push_back(leaf.toTensor());
  for (const int value : block.variables) {
    if (!dense_[value]->variable().trainable()) continue;
    trained.push_back(value);
    leaves.push_back(dense_[value]->leaf());
  }
  for (const TableLeaf& read : record.table_leaves) leaves.push_back(read.leaf);

  std::vector<at::Tensor> found = Differentiate(std::move(record.outputs), gradients, leaves);
  Release(block, next);

  auto each = std::make_move_iterator(found.begin());
  for (const auto& [value, leaf] : record.inputs) {
    const at::Tensor gradient = *each++;
    if (gradient.defined()) AddGradient(gradients, value, gradient);
  }
  // A gradient from a dummy batch alone should be zero, but would be NaN if zero met an infinity on
  // the way. It is therefore discarded.
  const auto has_real_rows = [&](const Shard* shard) {
    return !batch.is_dummy() || (batch.group.size() > 0 && uses_group_rows_.contains(shard));
  };
  for (const int value : trained) {
    at::Tensor gradient = *each++;
    if (!has_real_rows(dense_[value])) gradient.reset();
    GM_RETURN_IF_ERROR(dense_[value]->AddGradient(std::move(gradient)));
  }
  for (TableLeaf& read : record.table_leaves) {
    const at::Tensor gradient = *each++;
    GM_RETURN_IF_ERROR(read.table->AddGradient(std::move(read.lookup),
                                               gradient.defined() && has_real_rows(read.table)
                                                   ? gradient
                                                   : context_.device().Zeros(read.leaf.sizes()),
                                               read.frozen_row));
  }
  return absl::OkStatus();
}

absl::Status ShardedModel::ReduceGradients(const Block& block, bool in_background) {
  if (context_.world().size() == 1) return absl::OkStatus();
  for (const std::vector<int>& variables : block.buckets) {
    std::vector<DenseShard*> replicas;
    replicas.reserve(variables.size());
    for (const int variable : variables) {
      replicas.push_back(static_cast<DenseShard*>(shards_[variable].get()));
    }
    GM_RETURN_IF_ERROR(GradientBucket(replicas).Reduce(context_, in_background));
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::rank
