#include "worker/rank/executor/interpreter.h"

#include <algorithm>
#include <array>

#include "ATen/core/jit_type.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/trace.h"
#include "common/compiler/ops/registry.h"
#include "worker/rank/exceptions.h"

namespace gradmesh::rank {
namespace {

absl::StatusOr<int64_t> Calculate(std::string_view name, int64_t a, int64_t b) {
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return a * b;
  if (name == "min") return std::min(a, b);
  if (name == "max") return std::max(a, b);
  if (b == 0 || (name != "mod" && name != "floordiv")) {
    return BadInput("cannot compute ", Quoted(name), " of ", a, " and ", b);
  }
  // As in Python, a remainder has the sign of the divisor.
  const int64_t remainder = (a % b + b) % b;
  return name == "mod" ? remainder : (a - remainder) / b;
}

Operator BindArithmetic(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    GM_ASSIGN_OR_RETURN(const int64_t result,
                        Calculate(stack[0].toStringRef(), stack[1].toInt(), stack[2].toInt()));
    return Return(stack, result);
  };
}

Operator BindByMode(const Binding& /*binding*/) {
  return [](Pass& pass, torch::jit::Stack& stack) {
    return Return(stack, stack[pass.training ? 0 : 1]);
  };
}

struct OurOperator {
  std::string_view name;
  int arguments;
  Operator (*bind)(const Binding&);
};

constexpr auto kOurOperators = std::to_array<OurOperator>({
    {ops::kArithmetic, 3, BindArithmetic},
    {ops::kAttention, 7, BindAttention},
    {ops::kByMode, 2, BindByMode},
    {ops::kBinaryCrossentropy, 3, BindBinaryCrossentropy},
    {ops::kDropout, 2, BindDropout},
    {ops::kLinear, 4, BindLinear},
    {ops::kLookup, 3, BindLookup},
    {ops::kMse, 2, BindMse},
    {ops::kSparseCrossentropy, 3, BindSparseCrossentropy},
    {ops::kSparseMatmul, 2, BindSparseMatmul},
    {ops::kToHeads, 3, BindToHeads},
    {ops::kFromHeads, 3, BindFromHeads},
    {ops::kRecurrent, 9, BindRecurrent},
    {ops::kConvolution, 7, BindConvolution},
    {ops::kPool, 5, BindPool},
    {ops::kBatchNorm, 11, BindBatchNorm},
    {ops::kConstant, 1, BindConstant},
    {ops::kRealPositions, 1, BindRealPositions},
    {ops::kCheckRange, 5, BindCheckRange},
    {ops::kMae, 2, BindMae},
    {ops::kHuber, 3, BindHuber},
    {ops::kCrossentropy, 3, BindCrossentropy},
    {ops::kGatherRows, 1, BindGatherRows},
    {ops::kScatterRows, 1, BindScatterRows},
    {ops::kTakePart, 1, BindTakePart},
    {ops::kPadPart, 1, BindPadPart},
});

absl::StatusOr<Operator> Bind(const Binding& binding) {
  const v1::Node& node = binding.node();
  if (node.op().starts_with("aten.")) return BindAten(node);
  const auto* found = std::ranges::find(kOurOperators, node.op(), &OurOperator::name);
  if (found == kOurOperators.end()) return BadInput("this gradmesh has no such operator");
  if (node.arguments_size() != found->arguments) {
    return BadInput("it has ", node.arguments_size(), " arguments, but takes ", found->arguments);
  }
  return found->bind(binding);
}

// Without instructions for them, LibTorch's 16-bit products are many times slower than float32's.
// Its recurrent layers on a CPU would also keep their state in 16 bits.
Operator InItsPrecision(const Binding& binding, Operator bound) {
  const v1::Node& node = binding.node();
  std::vector<at::ScalarType> types;
  for (const int result : node.results()) {
    types.push_back(ToScalarType(binding.graph.values(result).type()));
  }
  const Device& device = binding.context.device();
  const bool is_emulated =
      ops::Has(node.op(), ops::kProduct) && Has16Bits(types[0]) &&
      (!device.Multiplies(types[0]) || (node.op() == ops::kRecurrent && device.gpu() == nullptr));
  if (node.widens() || is_emulated) return Widened(std::move(bound), std::move(types));
  return bound;
}

absl::Status InNode(const v1::Node& node, const absl::Status& status) {
  if (node.scope().empty()) return Annotate(node.op(), status);
  return Annotate(absl::StrCat(node.op(), " in ", Quoted(node.scope())), status);
}

}  // namespace

absl::StatusOr<Interpreter> Interpreter::Create(const v1::Graph& graph, const RankContext& context,
                                                const std::vector<Shard*>& shards) {
  Interpreter interpreter(graph, context.device().options().device());
  for (int n = 0; n < graph.nodes_size(); ++n) {
    const Binding binding = {graph, n, context, shards};
    absl::StatusOr<Operator> bound = Bind(binding);
    if (!bound.ok()) return InNode(graph.nodes(n), bound.status());
    interpreter.operators_.push_back(InItsPrecision(binding, *std::move(bound)));
  }
  return interpreter;
}

absl::Status Interpreter::Run(std::span<const Instruction> instructions, Pass& pass,
                              Frame& frame) const {
  torch::jit::Stack stack;
  for (const Instruction& instruction : instructions) {
    const absl::Status status =
        Guarded([&] { return RunNode(instruction.node, pass, frame, stack); });
    if (!status.ok()) return InNode(graph_->nodes(instruction.node), status);
    for (const int value : instruction.last_uses) frame[value] = {};
  }
  return absl::OkStatus();
}

c10::IValue Interpreter::Evaluate(const v1::Argument& argument, const Frame& frame) const {
  switch (argument.kind_case()) {
    case v1::Argument::kValue:
      return frame[argument.value()];
    case v1::Argument::kInteger:
      return argument.integer();
    case v1::Argument::kReal:
      return argument.real();
    case v1::Argument::kFlag:
      return argument.flag();
    case v1::Argument::kText:
      return argument.text();
    case v1::Argument::kType:
      return ToScalarType(argument.type());
    case v1::Argument::kDevice:
      return device_;
    case v1::Argument::kList: {
      c10::impl::GenericList list(c10::AnyType::get());
      for (const v1::Argument& item : argument.list().items()) {
        list.push_back(Evaluate(item, frame));
      }
      return list;
    }
    case v1::Argument::KIND_NOT_SET:
      break;
  }
  return {};
}

absl::Status Interpreter::RunNode(int index, Pass& pass, Frame& frame,
                                  torch::jit::Stack& stack) const {
  const v1::Node& node = graph_->nodes(index);
  const Trace::Span span("operator", node.op(), node.scope());
  stack.clear();
  for (const v1::Argument& argument : node.arguments()) stack.push_back(Evaluate(argument, frame));
  GM_RETURN_IF_ERROR(operators_[index](pass, stack));
  if (stack.size() != node.results_size()) {
    return BadInput("it has ", node.results_size(), " results, but gives ", stack.size());
  }
  for (int i = 0; i < node.results_size(); ++i) frame[node.results(i)] = std::move(stack[i]);
  return absl::OkStatus();
}

}  // namespace gradmesh::rank
