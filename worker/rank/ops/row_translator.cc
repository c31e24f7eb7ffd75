#include "worker/rank/ops/row_translator.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include <cfloat>
#include "ATen/TensorOperators.h"
#include "ATen/ops/empty.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/rewrites/row_forms.h"
#include "worker/rank/ops/aten.h"
#include "worker/rank/ops/row_builder.h"

namespace gradmesh::rank {
namespace {

using Function = kernels::RowProgram::Function;
using Op = kernels::RowProgram::Op;

void Require(bool condition) {
  if (!condition) throw NotARowProgram();
}

const v1::Argument& ArgumentAt(const v1::Node& node, int position) {
  return position < node.arguments_size() ? node.arguments(position)
                                          : v1::Argument::default_instance();
}

// Returns a constant argument, or `otherwise` if the node leaves it to its default.
double NumberAt(const v1::Node& node, int position, double otherwise = 0) {
  const v1::Argument& argument = ArgumentAt(node, position);
  if (argument.kind_case() == v1::Argument::KIND_NOT_SET) return otherwise;
  Require(argument.has_real() || argument.has_integer() || argument.has_flag());
  return argument.real() + static_cast<double>(argument.integer()) + (argument.flag() ? 1 : 0);
}

Function PowerFunction(double exponent) {
  if (exponent == 2) return Function::kSquare;
  if (exponent == 3) return Function::kCube;
  if (exponent == -1) return Function::kReciprocal;
  return exponent > 0 ? Function::kSqrt : Function::kRsqrt;
}

class RowTranslator {
 public:
  RowTranslator(const v1::Graph& graph, const std::map<int, at::Tensor>& indices, bool in_training)
      : graph_(graph), indices_(indices), in_training_(in_training) {}

  RowTranslation Run(const v1::Node& fused) && {
    std::set<int> inputs;
    std::set<int> results;
    for (const v1::Node& node : fused.body().nodes()) {
      for (const int input : OperandsOf(node)) {
        if (!results.contains(input)) inputs.insert(input);
      }
      results.insert(node.results().begin(), node.results().end());
    }
    for (const int input : inputs) values_[input] = builder_.AddInput(graph_.values(input));
    translation_.inputs.assign(inputs.begin(), inputs.end());
    for (const v1::Node& node : fused.body().nodes()) Translate(node);
    for (const int result : fused.results()) builder_.AddOutput(values_.at(result));
    translation_.program = std::move(builder_).Finish();
    return std::move(translation_);
  }

 private:
  // Returns the inputs whose elements a node computes with, which leaves out sizes and indices.
  std::vector<int> OperandsOf(const v1::Node& node) const {
    const RowForm form = RowFormOf(graph_, node);
    std::vector<int> inputs = InputsOf(node);
    const bool reads_only_first = form == RowForm::kReshape || form == RowForm::kExpand ||
                                  form == RowForm::kDropout || form == RowForm::kRearrange;
    if (reads_only_first && !node.arguments(0).has_list()) inputs.resize(1);
    return inputs;
  }

  void Translate(const v1::Node& node) {
    const RowForm form = RowFormOf(graph_, node);
    if (form == RowForm::kRearrange) return Rearrange(node);
    const v1::Value& value = graph_.values(node.results(0));
    like_ = {at::empty(RowBuilder::ShapeOf(value), at::kLong), RowBuilder::ItemDimensionsOf(value)};
    Places result = Compute(node, form);
    // The result is rounded where the operator by itself would round it.
    const bool is_rounded =
        (form == RowForm::kReshape || form == RowForm::kExpand || form == RowForm::kCopy) &&
        graph_.values(InputsOf(node)[0]).type() == v1::BFLOAT16;
    if (value.type() == v1::BFLOAT16 && !is_rounded) result = Apply({.op = Op::kRound}, result);
    Define(node.results(0), result.places);
  }

  // Nothing has checked the shapes that a Program states, so each is checked here.
  void Define(int id, const at::Tensor& places) {
    Require(places.sizes().equals(RowBuilder::ShapeOf(graph_.values(id))));
    values_[id] = {places, RowBuilder::ItemDimensionsOf(graph_.values(id))};
  }

  Places Compute(const v1::Node& node, RowForm form) {
    switch (form) {
      case RowForm::kCopy:
        return Operand(node, 0);
      case RowForm::kReshape:
        return {Operand(node, 0).places.reshape(like_.places.sizes()), like_.item_dimensions};
      case RowForm::kExpand:
        return Broadcast(node, 0);
      case RowForm::kFunction:
        return Apply(FunctionOf(node), Operand(node, 0));
      case RowForm::kArithmetic:
        return Arithmetic(node);
      case RowForm::kSelect:
        return Select(node);
      case RowForm::kSum:
        return Sum(node);
      case RowForm::kNormalize:
        return Normalize(node);
      case RowForm::kDropout:
        return Dropout(node);
      case RowForm::kLinear:
        return Linear(node);
      case RowForm::kProduct:
        return MatrixProduct(node);
      case RowForm::kLoss:
        return Loss(node);
      default:
        throw NotARowProgram();
    }
  }

  const Places& Operand(const v1::Node& node, int position) const {
    const v1::Argument& argument = ArgumentAt(node, position);
    Require(argument.has_value() && values_.contains(argument.value()));
    return values_.at(argument.value());
  }

  // Returns an argument, which may be a number, in the shape of the node's result.
  Places Broadcast(const v1::Node& node, int position) {
    if (!ArgumentAt(node, position).has_value()) {
      return builder_.Add({.op = Op::kFill, .alpha = static_cast<float>(NumberAt(node, position))},
                          like_);
    }
    return {Operand(node, position).places.expand_as(like_.places), like_.item_dimensions};
  }

  // Returns the register of a weight that has this many elements, or -1 if the node has none.
  int Weight(const v1::Node& node, int position, int64_t elements) const {
    if (!ArgumentAt(node, position).has_value()) return -1;
    const Places& weight = Operand(node, position);
    const std::optional<int> found = builder_.Find(weight);
    Require(found && weight.item_dimensions.empty() && weight.places.numel() == elements);
    return *found;
  }

  Places Apply(RowBuilder::Instruction instruction, const Places& a) {
    instruction.a = builder_.Gather(a);
    return builder_.Add(std::move(instruction), a);
  }

  Places Apply(RowBuilder::Instruction instruction, const Places& a, const Places& b) {
    Require(a.places.sizes() == b.places.sizes() && a.item_dimensions == b.item_dimensions);
    instruction.b = builder_.Gather(b);
    return Apply(std::move(instruction), a);
  }

  Places Affine(const Places& x, double factor, double offset = 0) {
    return Apply({.op = Op::kFunction,
                  .alpha = static_cast<float>(factor),
                  .beta = static_cast<float>(offset)},
                 x);
  }

  // Runs the node's own ATen operator on the places.
  void Rearrange(const v1::Node& node) {
    frame_.resize(graph_.values_size());
    for (const auto& [id, index] : indices_) frame_[id] = index;
    for (const int input : OperandsOf(node)) frame_[input] = values_.at(input).places;
    BoundArguments arguments(node, at::kCPU);
    const absl::StatusOr<Operator> kernel = BindAten(node, arguments);
    torch::jit::Stack stack;
    arguments.Load(frame_, stack);
    const Batch no_batch;
    Pass pass = {no_batch};
    Require(kernel.ok() && (*kernel)(pass, stack).ok() && std::ssize(stack) == node.results_size());
    for (int i = 0; i < node.results_size(); ++i) Define(node.results(i), stack[i].toTensor());
  }

  static RowBuilder::Instruction FunctionOf(const v1::Node& node) {
    const auto calling = [](Function function, double alpha = 1) {
      return RowBuilder::Instruction{
          .op = Op::kFunction, .function = function, .alpha = static_cast<float>(alpha)};
    };
    for (const auto& [name, function] : {std::pair{"aten.abs", Function::kAbs},
                                         {"aten.exp", Function::kExp},
                                         {"aten.reciprocal", Function::kReciprocal},
                                         {"aten.relu", Function::kRelu},
                                         {"aten.rsqrt", Function::kRsqrt},
                                         {"aten.sigmoid", Function::kSigmoid},
                                         {"aten.silu", Function::kSilu},
                                         {"aten.sqrt", Function::kSqrt},
                                         {"aten.square", Function::kSquare},
                                         {"aten.tanh", Function::kTanh}}) {
      if (ops::Is(node, {name})) return calling(function);
    }
    if (ops::Is(node, {"aten.neg"})) return calling(Function::kAffine, -1);
    if (ops::Is(node, {"aten.pow"})) return calling(PowerFunction(NumberAt(node, 1)));
    if (ops::Is(node, {"aten.leaky_relu"})) {
      return calling(Function::kLeakyRelu, NumberAt(node, 1, 0.01));
    }
    Require(ops::Is(node, {"aten.gelu"}));
    return calling(ArgumentAt(node, 1).text() == "tanh" ? Function::kGeluTanh : Function::kGelu);
  }

  Places Arithmetic(const v1::Node& node) {
    const Places a = Broadcast(node, 0);
    const bool has_number = !ArgumentAt(node, 1).has_value();
    if (ops::Is(node, {"aten.mul"})) {
      return has_number ? Affine(a, NumberAt(node, 1))
                        : Apply({.op = Op::kMultiply}, a, Broadcast(node, 1));
    }
    if (ops::Is(node, {"aten.div"})) return Apply({.op = Op::kDivide}, a, Broadcast(node, 1));
    const double alpha = NumberAt(node, 2, 1) * (ops::Is(node, {"aten.add"}) ? 1 : -1);
    if (ops::Is(node, {"aten.rsub"})) return Affine(a, alpha, NumberAt(node, 1));
    if (has_number) return Affine(a, 1, alpha * NumberAt(node, 1));
    return Apply({.op = Op::kAdd, .alpha = static_cast<float>(alpha)}, a, Broadcast(node, 1));
  }

  Places Select(const v1::Node& node) {
    const bool fills = ops::Is(node, {"aten.masked_fill"});
    const int condition = builder_.Gather(Broadcast(node, fills ? 1 : 0));
    const Places if_true = Broadcast(node, fills ? 2 : 1);
    return Apply({.op = Op::kSelect, .c = condition}, if_true, Broadcast(node, fills ? 0 : 2));
  }

  Places Total(const Places& x, at::IntArrayRef dimensions, bool is_mean) {
    Places sum = builder_.AddSum(x, dimensions);
    const int64_t terms = x.places.numel() / sum.places.numel();
    if (is_mean && terms > 1) sum = Affine(sum, 1.0 / static_cast<double>(terms));
    return {sum.places.reshape(like_.places.sizes()), like_.item_dimensions};
  }

  Places Sum(const v1::Node& node) {
    std::vector<int64_t> dimensions;
    for (const v1::Argument& item : ArgumentAt(node, 1).list().items()) {
      Require(item.has_integer());
      dimensions.push_back(item.integer());
    }
    return Total(Operand(node, 0), dimensions, ops::Is(node, {"aten.mean"}));
  }

  Places Normalize(const v1::Node& node) {
    const Places& x = Operand(node, 0);
    const bool centers = ops::Is(node, {"aten.layer_norm"});
    const int64_t dimensions = ArgumentAt(node, 1).list().items_size();
    const int64_t size = Product(x.places.sizes().slice(x.places.dim() - dimensions));
    const double epsilon = centers ? NumberAt(node, 4, 1e-5) : NumberAt(node, 3, FLT_EPSILON);
    return Apply({.op = Op::kNormalize,
                  .b = Weight(node, 2, size),
                  .c = centers ? Weight(node, 3, size) : -1,
                  .alpha = static_cast<float>(epsilon),
                  .depth = size,
                  .centers = centers},
                 x);
  }

  Places Dropout(const v1::Node& node) {
    const double rate = NumberAt(node, 1);
    if (!in_training_ || rate == 0) return Operand(node, 0);
    translation_.dropouts.push_back(&node);
    return Apply({.op = Op::kDropout,
                  .alpha = static_cast<float>(rate),
                  .draw = static_cast<int>(translation_.dropouts.size()) - 1},
                 Operand(node, 0));
  }

  // Adds a product whose operands b and c are set.
  Places Multiplied(RowBuilder::Instruction product, const Places& a, int64_t columns) {
    std::vector<int64_t> shape = a.places.sizes().vec();
    product.op = Op::kProduct;
    product.a = builder_.Gather(a);
    product.depth = std::exchange(shape.back(), columns);
    product.columns = columns;
    return builder_.Add(std::move(product), {at::empty(shape, at::kLong), a.item_dimensions});
  }

  Places Linear(const v1::Node& node) {
    const Places& x = Operand(node, 0);
    const bool is_transposed = HasTransposedWeight(node);
    const int64_t columns = Operand(node, 1).places.size(is_transposed ? 0 : 1);
    return Multiplied({.b = Weight(node, 1, x.places.size(-1) * columns),
                       .c = Weight(node, 2, columns),
                       .is_transposed = is_transposed},
                      x, columns);
  }

  Places MatrixProduct(const v1::Node& node) {
    const Places& a = Operand(node, 0);
    const Places& b = Operand(node, 1);
    Require(a.places.size(-1) == b.places.size(-2));
    const int left = builder_.Gather(a);
    // The pairwise dot products of some vectors multiply a matrix by its own transpose.
    const Places transposed = {b.places.mT(), b.item_dimensions};
    const std::optional<int> found =
        a.places.equal(transposed.places) ? left : builder_.Find(transposed);
    return Multiplied(
        {.b = found ? *found : builder_.Gather(b), .is_transposed = found.has_value()}, a,
        b.places.size(-1));
  }

  Places Loss(const v1::Node& node) {
    const Places& x = Operand(node, 0);
    if (ops::Is(node, {"gradmesh.sparse_categorical_crossentropy"})) {
      const int label = node.arguments(1).value();
      Require(Operand(node, 1).places.sizes() == like_.places.sizes() &&
              x.places.sizes().slice(0, x.places.dim() - 1) == like_.places.sizes() &&
              graph_.values(label).type() == v1::INT64);
      int64_t& classes = translation_.labels.try_emplace(label, x.places.size(-1)).first->second;
      classes = std::min(classes, x.places.size(-1));
      const int logits = builder_.Gather(x);
      return builder_.Add({.op = Op::kCrossEntropy,
                           .a = logits,
                           .b = builder_.Gather(Broadcast(node, 1)),
                           .depth = x.places.size(-1)},
                          like_);
    }
    const Places label = {Operand(node, 1).places.expand_as(x.places), x.item_dimensions};
    Places losses;
    if (ops::Is(node, {"aten.mse_loss", "gradmesh.mse"})) {
      losses = Apply({.op = Op::kFunction, .function = Function::kSquare},
                     Apply({.op = Op::kAdd, .alpha = -1}, x, label));
    } else {
      const Places softplus = Apply({.op = Op::kFunction, .function = Function::kSoftplus}, x);
      losses =
          Apply({.op = Op::kAdd, .alpha = -1}, softplus, Apply({.op = Op::kMultiply}, x, label));
    }
    return ops::IsAten(node.op()) ? losses : Total(losses, {-1}, /*is_mean=*/true);
  }

  const v1::Graph& graph_;
  const std::map<int, at::Tensor>& indices_;
  const bool in_training_;
  RowBuilder builder_;
  RowTranslation translation_;
  std::map<int, Places> values_;
  // This has the shape of the result of the node that is being translated.
  Places like_;
  Frame frame_;
};

}  // namespace

std::vector<int> IndexInputsOf(const v1::Graph& graph, const v1::Node& fused) {
  std::vector<int> indices;
  for (const v1::Node& node : fused.body().nodes()) {
    if (RowFormOf(graph, node) != RowForm::kRearrange || node.arguments(0).has_list()) continue;
    const std::vector<int> inputs = InputsOf(node);
    indices.insert(indices.end(), inputs.begin() + 1, inputs.end());
  }
  return indices;
}

std::optional<RowTranslation> TranslateRows(const v1::Graph& graph, const v1::Node& fused,
                                            const std::map<int, at::Tensor>& indices,
                                            bool in_training) {
  // The operators one by one then do the work, or report what is wrong with it.
  try {
    return RowTranslator(graph, indices, in_training).Run(fused);
  } catch (const NotARowProgram&) {
    return std::nullopt;
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

}  // namespace gradmesh::rank
