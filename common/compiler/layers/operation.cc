// Implements the `operation` layer, which applies a function of keras.ops. A new function is a line
// in one of the two tables. The Keras importer lists the same names, in operations.py.

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"
#include "common/compiler/layers/tensors.h"

namespace gradmesh::layers {
namespace {

using OperationOptions = v1::Layer::Operation;

struct ElementwiseFunction {
  enum Kind {
    kArithmetic,
    // The result or the gradient is not finite for some finite operands.
    kPartial,
    kComparison,
    // The first operand is a condition, and the others are numbers.
    kChoice,
  };

  std::string_view op;
  // A function of three operands takes an input first, and then x1 and x2.
  int operands = 1;
  Kind kind = kArithmetic;
};

const std::map<std::string, ElementwiseFunction>& ElementwiseFunctions() {
  using enum ElementwiseFunction::Kind;
  static const auto* const functions = new std::map<std::string, ElementwiseFunction>{
      {"abs", {"aten.abs.default"}},
      {"add", {"aten.add.Tensor", 2}},
      {"ceil", {"aten.ceil.default"}},
      {"clip", {"aten.clamp.Tensor", 3}},
      {"cos", {"aten.cos.default"}},
      {"divide", {"aten.div.Tensor", 2, kPartial}},
      {"equal", {"aten.eq.Tensor", 2, kComparison}},
      {"erf", {"aten.erf.default"}},
      {"exp", {"aten.exp.default", 1, kPartial}},
      {"expm1", {"aten.expm1.default", 1, kPartial}},
      {"floor", {"aten.floor.default"}},
      {"greater", {"aten.gt.Tensor", 2, kComparison}},
      {"greater_equal", {"aten.ge.Tensor", 2, kComparison}},
      {"less", {"aten.lt.Tensor", 2, kComparison}},
      {"less_equal", {"aten.le.Tensor", 2, kComparison}},
      {"log", {"aten.log.default", 1, kPartial}},
      {"log10", {"aten.log10.default", 1, kPartial}},
      {"log1p", {"aten.log1p.default", 1, kPartial}},
      {"log2", {"aten.log2.default", 1, kPartial}},
      {"logical_and", {"aten.logical_and.default", 2, kComparison}},
      {"logical_not", {"aten.logical_not.default", 1, kComparison}},
      {"logical_or", {"aten.logical_or.default", 2, kComparison}},
      {"maximum", {"aten.maximum.default", 2}},
      {"minimum", {"aten.minimum.default", 2}},
      {"mod", {"aten.remainder.Tensor", 2, kPartial}},
      {"multiply", {"aten.mul.Tensor", 2}},
      {"negative", {"aten.neg.default"}},
      {"not_equal", {"aten.ne.Tensor", 2, kComparison}},
      {"power", {"aten.pow.Tensor_Tensor", 2, kPartial}},
      {"reciprocal", {"aten.reciprocal.default", 1, kPartial}},
      {"round", {"aten.round.default"}},
      {"rsqrt", {"aten.rsqrt.default", 1, kPartial}},
      {"sign", {"aten.sign.default"}},
      {"sin", {"aten.sin.default"}},
      {"sqrt", {"aten.sqrt.default", 1, kPartial}},
      {"square", {"aten.square.default"}},
      {"stop_gradient", {"aten.detach.default"}},
      {"subtract", {"aten.sub.Tensor", 2}},
      {"where", {"aten.where.self", 3, kChoice}},
  };
  return *functions;
}

struct AxisFunction {
  std::string_view op;
  // Padding with this value has no effect on the result. Without one, rows need equal lengths.
  std::optional<double> neutral;
  // A function that does not reduce takes one axis, and keeps its input's shape.
  bool reduces = true;
};

const std::map<std::string, AxisFunction>& AxisFunctions() {
  static const auto* const functions = new std::map<std::string, AxisFunction>{
      {"cumsum", {"aten.cumsum.default", 0, false}},
      {"max", {"aten.amax.default", -INFINITY}},
      {"mean", {"aten.mean.dim", 0}},
      {"min", {"aten.amin.default", INFINITY}},
      // A finite value keeps the softmax of a row that is all padding finite.
      {"softmax", {"aten.softmax.int", -1e30, false}},
      {"std", {"aten.std.dim"}},
      {"sum", {"aten.sum.dim_IntList", 0}},
      {"var", {"aten.var.dim"}},
  };
  return *functions;
}

absl::StatusOr<GraphValue> ConstantOperand(const LayerCall& call, std::span<const double> values,
                                           const OperationOptions& options) {
  if (values.size() == 1 || options.shape().empty()) return ConstantTensor(call.graph(), values);
  const std::vector<int64_t> shape(options.shape().begin(), options.shape().end());
  double elements = 1;
  for (const int64_t size : shape) elements *= static_cast<double>(size);
  if (elements == static_cast<double>(values.size())) {
    return ConstantTensor(call.graph(), values, shape);
  }
  return BadInput("a constant has ", values.size(), " values, which do not fill the shape ",
                  FormatShape(shape));
}

// Returns the operands in order. The layer's inputs stand wherever the options have no constant.
absl::StatusOr<std::vector<GraphValue>> OperandsOf(const LayerCall& call, int count,
                                                   const OperationOptions& options) {
  std::vector<std::span<const double>> constants(count % 2);
  if (count > 1) constants.insert(constants.end(), {options.x1(), options.x2()});
  const auto inputs = static_cast<int>(
      std::ranges::count_if(constants, [](const auto& values) { return values.empty(); }));
  if (inputs == 0) return BadInput("x1 and x2 cannot both be constants; leave out one");
  GM_RETURN_IF_ERROR(call.ExpectInputs(inputs, inputs));
  std::vector<GraphValue> operands;
  int next = 0;
  for (const std::span<const double> values : constants) {
    GM_ASSIGN_OR_RETURN(operands.emplace_back(), values.empty()
                                                     ? call.Floats(next++)
                                                     : ConstantOperand(call, values, options));
  }
  return operands;
}

absl::StatusOr<GraphValue> ApplyElementwise(const LayerCall& call,
                                            const ElementwiseFunction& function,
                                            const OperationOptions& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(std::vector<GraphValue> operands,
                      OperandsOf(call, function.operands, options));
  Shape shape = call.inputs()[0].shape;
  for (const GraphValue& operand : operands) {
    // Broadcasting aligns the last axes, so it would move the rows of an input of lower rank.
    const std::optional<Shape> both = BroadcastShape(shape, operand.shape);
    if (!both || both->size() != shape.size() ||
        (operand.has_rows && operand.shape.size() != shape.size())) {
      return BadInput("its input ", call.DescribeInput(0), " and an operand with shape ",
                      FormatShape(operand.shape), " do not fit: inputs must have equally many ",
                      "dimensions, and in each the sizes must be equal, or 1");
    }
    shape = *both;
  }
  if (function.kind == ElementwiseFunction::kPartial) {
    // Padding must stay finite, and each of these functions is defined at 0.5. Under
    // time_distributed, the padded steps are among the rows.
    padding::NeedEqualLengths(graph, shape[0]);
    for (GraphValue& operand : operands) {
      if (operand.has_rows) operand = padding::Fill(graph, operand, 0.5);
    }
  }
  if (function.kind == ElementwiseFunction::kChoice) {
    operands[0] = graph.Cast(operands[0], v1::BOOL);
  }
  return graph.Op(function.op, {operands.begin(), operands.end()}, shape,
                  function.kind == ElementwiseFunction::kComparison ? v1::BOOL : v1::FLOAT32);
}

// Reduces `x` over `axes`. `is_padded` says that its padding there holds the neutral value.
GraphValue ReduceAxes(GraphBuilder& graph, const AxisFunction& function, const GraphValue& x,
                      const std::vector<int>& axes, bool is_padded,
                      const OperationOptions& options) {
  Shape shape = x.shape;
  for (const int axis : axes | std::views::reverse) {
    shape[axis] = 1;
    if (!options.keepdims()) shape = WithoutAxis(shape, axis);
  }
  const auto reduce = [&](std::string_view op, const GraphValue& tensor) {
    return graph.Op(op, {tensor, axes, options.keepdims()}, shape);
  };
  if (!function.neutral) {
    return graph.Op(function.op, {x, axes, /*unbiased=*/false, options.keepdims()}, shape);
  }
  if (is_padded && options.function() == "mean") {
    const GraphValue real =
        padding::Fill(graph, graph.Op("aten.ones_like.default", {x}, x.shape), 0);
    const GraphValue counts =
        Combined(graph, "aten.clamp_min.default", reduce("aten.sum.dim_IntList", real), 1);
    return Combined(graph, "aten.div.Tensor", reduce("aten.sum.dim_IntList", x), counts);
  }
  GraphValue y = reduce(function.op, x);
  if (!is_padded || std::isfinite(*function.neutral)) return y;
  // As in pooling, an empty row gives zeros.
  const GraphValue is_empty = graph.Op("aten.eq.Scalar", {y, *function.neutral}, shape, v1::BOOL);
  return graph.Op("aten.masked_fill.Scalar", {y, is_empty, 0}, shape);
}

absl::StatusOr<GraphValue> ApplyAlongAxes(const LayerCall& call, const AxisFunction& function,
                                          const OperationOptions& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(GraphValue x, call.OnlyInput(2));
  GM_ASSIGN_OR_RETURN(const std::vector<int> axes, call.Axes(0, options.axis()));
  if (axes.empty()) return BadInput(options.function(), " needs an axis");
  if (!function.reduces && (axes.size() > 1 || options.has_keepdims())) {
    return BadInput(options.function(), " takes one axis, and no keepdims");
  }
  bool is_padded = false;
  for (const int axis : axes) {
    is_padded |= padding::IsPadded(graph, x.shape[axis]);
    if (!function.neutral) padding::NeedEqualLengths(graph, x.shape[axis]);
  }
  if (is_padded && function.neutral) x = padding::Fill(graph, x, *function.neutral);
  if (!function.reduces) return graph.Op(function.op, {x, axes[0]}, x.shape);
  return ReduceAxes(graph, function, x, axes, is_padded, options);
}

}  // namespace

absl::StatusOr<GraphValue> Operation(const LayerCall& call, const OperationOptions& options) {
  const std::string& name = options.function();
  const auto elementwise = ElementwiseFunctions().find(name);
  const bool is_elementwise = elementwise != ElementwiseFunctions().end();
  const bool has_axes = AxisFunctions().contains(name);
  if (!is_elementwise && !has_axes && name != "to_ids") {
    std::vector<std::string> names = {"to_ids"};
    std::ranges::copy(std::views::keys(ElementwiseFunctions()), std::back_inserter(names));
    std::ranges::copy(std::views::keys(AxisFunctions()), std::back_inserter(names));
    return BadInput("unknown function ", Quoted(name), "; ", Suggest(name, names));
  }
  if (!has_axes && (!options.axis().empty() || options.has_keepdims())) {
    return BadInput(name, " takes no axis and no keepdims");
  }
  if ((!is_elementwise || elementwise->second.operands == 1) &&
      options.x1_size() + options.x2_size() + options.shape_size() > 0) {
    return BadInput(name, " takes no constants, so leave out x1, x2 and shape");
  }
  call.WarnIfMasked();
  if (is_elementwise) return ApplyElementwise(call, elementwise->second, options);
  if (has_axes) return ApplyAlongAxes(call, AxisFunctions().at(name), options);
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInputAsItIs());
  return call.graph().At(call.graph().Cast(x, v1::INT64).id);
}

}  // namespace gradmesh::layers
