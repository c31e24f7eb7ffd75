#include "worker/rank/executor/interpreter.h"

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/trace.h"
#include "common/compiler/cost/flops.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/ops/aten.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/widened.h"

namespace gradmesh::rank {
namespace {

// Makes a kernel compute in float32 if mixed precision asks for that, or if the device has no
// 16-bit instructions. Without them, LibTorch's 16-bit products are many times slower than
// float32's.
Operator InItsPrecision(const Binding& binding, Operator kernel) {
  const v1::Node& node = binding.node();
  std::vector<at::ScalarType> types;
  for (const int result : node.results()) {
    types.push_back(ToScalarType(binding.graph.values(result).type()));
  }
  const Device& device = binding.context.device();
  const bool is_emulated = ops::DefinitionOf(node).precision() == v1::PrecisionRule::LOW &&
                           Has16Bits(types[0]) &&
                           (!device.Multiplies(types[0]) ||
                            (ops::Has(node, v1::Trait::FLOAT32_ON_CPU) && device.gpu() == nullptr));
  if (node.widens() || is_emulated) return Widened(std::move(kernel), std::move(types));
  return kernel;
}

// Returns the inputs whose absence makes the interpreter skip a node, and marks the node's results
// if they may be absent in turn.
std::vector<int> FollowGates(const v1::Node& node, std::vector<bool>& is_gated) {
  std::vector<int> inputs = InputsOf(node);
  std::erase_if(inputs, [&](int value) { return !is_gated[value]; });
  for (const int result : node.results()) {
    is_gated[result] = !inputs.empty() || ops::Has(node, v1::Trait::STARTS_BRANCH);
  }
  const bool takes_none =
      ops::Has(node, v1::Trait::JOINS_BRANCHES) || ops::Has(node, v1::Trait::SELECTS_BY_MODE);
  return takes_none ? std::vector<int>() : inputs;
}

absl::Status InNode(const v1::Node& node, const absl::Status& status) {
  if (node.scope().empty()) return Annotate(node.op(), status);
  return Annotate(absl::StrCat(node.op(), " in ", Quoted(node.scope())), status);
}

}  // namespace

absl::StatusOr<Interpreter> Interpreter::Create(const v1::Program& program,
                                                const RankContext& context,
                                                const std::vector<Shard*>& shards) {
  const v1::Graph& graph = program.graph();
  const std::vector<double> flops = FlopsPerElement(program, context.mesh().model());
  Interpreter interpreter;
  std::vector<bool> is_gated(graph.values_size());
  for (const v1::Node& node : graph.nodes()) {
    GM_ASSIGN_OR_RETURN(BoundNode bound, Bind({graph, node, context, shards}));
    bound.gated_inputs = FollowGates(node, is_gated);
    bound.flops_per_element = flops[interpreter.nodes_.size()];
    interpreter.nodes_.push_back(std::move(bound));
  }
  return interpreter;
}

absl::Status Interpreter::Run(std::span<const Instruction> instructions, Pass& pass,
                              Frame& frame) const {
  torch::jit::Stack stack;
  for (const Instruction& instruction : instructions) {
    const BoundNode& bound = nodes_[instruction.node];
    GM_RETURN_IF_ERROR(RunNode(bound, pass, frame, stack));
    if (const c10::IValue& result = frame[bound.node->results(0)]; result.isTensor()) {
      pass.flops += bound.flops_per_element * static_cast<double>(result.toTensor().numel());
    }
    for (const int value : instruction.last_uses) frame[value] = {};
  }
  return absl::OkStatus();
}

absl::StatusOr<Interpreter::BoundNode> Interpreter::Bind(const Binding& binding) {
  const v1::Node& node = binding.node();
  absl::StatusOr<BoundNode> bound = Guarded([&]() -> absl::StatusOr<BoundNode> {
    if (ops::DefinitionOf(node).name().empty()) return BadInput("this operator is not allowed");
    GM_RETURN_IF_ERROR(ops::CheckArguments(node));
    BoundArguments arguments(node, binding.context.device().options().device());
    Operator kernel;
    if (ops::IsAten(node.op())) {
      GM_ASSIGN_OR_RETURN(kernel, BindAten(node, arguments));
    } else {
      kernel = KernelRegistry::Get().Bind(binding);
    }
    return BoundNode{&node, std::move(arguments), InItsPrecision(binding, std::move(kernel))};
  });
  if (!bound.ok()) return InNode(node, bound.status());
  for (const v1::Node& inner : node.body().nodes()) {
    GM_ASSIGN_OR_RETURN(BoundNode each, Bind(binding.For(inner)));
    bound->body.push_back(std::move(each));
  }
  return bound;
}

absl::Status Interpreter::RunNode(const BoundNode& bound, Pass& pass, Frame& frame,
                                  torch::jit::Stack& stack) {
  const v1::Node& node = *bound.node;
  if (std::ranges::any_of(bound.gated_inputs, [&](int value) { return frame[value].isNone(); })) {
    return absl::OkStatus();
  }
  const Trace::Span span("operator", node.op(), node.scope());
  const absl::Status status = Guarded([&] {
    bound.arguments.Load(frame, stack);
    return bound.kernel(pass, stack);
  });
  if (!status.ok()) return InNode(node, status);
  if (stack.empty() && !bound.body.empty()) return RunBody(bound, pass, frame, stack);
  if (stack.size() != node.results_size()) {
    return InNode(node,
                  BadInput("it has ", node.results_size(), " results, but gives ", stack.size()));
  }
  for (int i = 0; i < node.results_size(); ++i) frame[node.results(i)] = std::move(stack[i]);
  return absl::OkStatus();
}

absl::Status Interpreter::RunBody(const BoundNode& fused, Pass& pass, Frame& frame,
                                  torch::jit::Stack& stack) {
  for (const BoundNode& inner : fused.body) GM_RETURN_IF_ERROR(RunNode(inner, pass, frame, stack));
  for (const BoundNode& inner : fused.body) {
    for (const int value : inner.node->results()) {
      if (std::ranges::count(fused.node->results(), value) == 0) frame[value] = {};
    }
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::rank
