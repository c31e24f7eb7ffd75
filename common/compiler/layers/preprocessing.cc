// Implements the layers that scale, bin, encode and mask their input, and that learn nothing.

#include <algorithm>
#include <numeric>

#include "common/base/box.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"
#include "common/compiler/layers/tensors.h"

namespace gradmesh::layers {
namespace {

// Returns an option as a constant that broadcasts against the input. The option has one value, or
// one for each element of `shape`.
absl::StatusOr<GraphValue> OptionTensor(const LayerCall& call, std::string_view name,
                                        std::span<const double> values,
                                        const std::vector<int64_t>& shape) {
  if (values.size() == 1) return ConstantTensor(call.graph(), values);
  if (std::ssize(values) == Product(shape)) return ConstantTensor(call.graph(), values, shape);
  return BadInput("its ", name, " has ", Counted(std::ssize(values), "value"), ", but its input ",
                  call.DescribeInput(0), " needs 1",
                  Product(shape) > 1 ? absl::StrCat(" or ", Product(shape)) : "");
}

// Returns the mean or the variance of a normalization, in a shape that broadcasts against the
// input.
absl::StatusOr<GraphValue> StatisticOf(const LayerCall& call, std::string_view name,
                                       std::span<const double> stated,
                                       const std::vector<int>& axes) {
  if (stated.size() == 1) return ConstantTensor(call.graph(), stated);
  std::vector<int64_t> sizes;
  std::vector<int64_t> shape(call.inputs()[0].rank() - 1, 1);
  for (const int axis : axes) {
    GM_ASSIGN_OR_RETURN(shape[axis - 1], call.FixedSize(0, axis));
    sizes.push_back(shape[axis - 1]);
  }
  if (!stated.empty()) return OptionTensor(call, name, stated, shape);
  GM_ASSIGN_OR_RETURN(const GraphValue variable, call.LoadedVariable(name, sizes));
  return call.graph().Op("aten.reshape.default", {variable, shape},
                         Shape(shape.begin(), shape.end()));
}

// Encodes INT64 `ids` below `depth` in one of Keras's output modes other than "int".
GraphValue EncodeIds(GraphBuilder& graph, GraphValue ids, int64_t depth, std::string_view mode) {
  // The ids that share a result are put along the last axis, and each adds 1 to its position.
  if (ids.rank() == 1 || (mode == "one_hot" && ids.shape.back() != 1)) {
    ids = graph.Unsqueeze(ids, -1);
  } else if (mode != "one_hot") {
    std::vector<int> order(ids.rank());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    ids = Permuted(graph, ids, order);
  }
  const GraphValue ones =
      padding::Fill(graph, graph.Op("aten.ones_like.default", {ids, v1::FLOAT32}, ids.shape), 0);
  std::vector<Arg> sizes = SizesOf(graph, ids);
  sizes.back() = depth;
  const Shape shape = WithLast(ids.shape, depth);
  const GraphValue zeros = graph.Op("aten.new_zeros.default", {ones, sizes}, shape);
  const GraphValue counts = graph.Op("aten.scatter_add.default", {zeros, -1, ids, ones}, shape);
  return mode == "multi_hot" ? Combined(graph, "aten.clamp_max.default", counts, 1) : counts;
}

}  // namespace

absl::StatusOr<GraphValue> Normalization(const LayerCall& call,
                                         const v1::Layer::Normalization& options) {
  constexpr double kLeastDeviation = 1e-7;
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  if (options.mean().empty() != options.variance().empty()) {
    return BadInput("give both its mean and its variance, or neither to load them from weights");
  }
  std::vector<int> axes;
  if (options.axis_size() > 1 || options.axis(0) != 0) {
    GM_ASSIGN_OR_RETURN(axes, call.Axes(0, options.axis()));
  }
  GM_ASSIGN_OR_RETURN(const GraphValue mean, StatisticOf(call, "mean", options.mean(), axes));
  GM_ASSIGN_OR_RETURN(const GraphValue variance,
                      StatisticOf(call, "variance", options.variance(), axes));
  const GraphValue deviation =
      Combined(graph, "aten.clamp_min.default",
               graph.Op("aten.sqrt.default", {variance}, variance.shape), kLeastDeviation);
  if (options.invert()) {
    return Combined(graph, "aten.add.Tensor", Combined(graph, "aten.mul.Tensor", x, deviation),
                    mean);
  }
  return Combined(graph, "aten.div.Tensor", Combined(graph, "aten.sub.Tensor", x, mean), deviation);
}

absl::StatusOr<GraphValue> Rescaling(const LayerCall& call, const v1::Layer::Rescaling& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  const std::vector<int64_t> last = {x.shape.back().varies() ? 1 : x.shape.back().size};
  GM_ASSIGN_OR_RETURN(const GraphValue scale, OptionTensor(call, "scale", options.scale(), last));
  GM_ASSIGN_OR_RETURN(const GraphValue offset,
                      OptionTensor(call, "offset", options.offset(), last));
  return Combined(graph, "aten.add.Tensor", Combined(graph, "aten.mul.Tensor", x, scale), offset);
}

absl::StatusOr<GraphValue> Discretization(const LayerCall& call,
                                          const v1::Layer::Discretization& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  if (!std::ranges::is_sorted(options.bin_boundaries())) {
    return BadInput("its bin_boundaries must be in increasing order");
  }
  call.WarnIfMasked();
  const GraphValue boundaries = ConstantTensor(graph, options.bin_boundaries());
  const GraphValue is_past = graph.Op("aten.ge.Tensor", {graph.Unsqueeze(x, -1), boundaries},
                                      Appended(x.shape, boundaries.shape[0]), v1::BOOL);
  GraphValue bins =
      graph.Op("aten.sum.dim_IntList", {is_past, std::vector{-1}}, x.shape, v1::INT64);
  if (options.output_mode() == "int") return bins;
  return EncodeIds(graph, bins, options.bin_boundaries_size() + 1, options.output_mode());
}

absl::StatusOr<GraphValue> CategoryEncoding(const LayerCall& call,
                                            const v1::Layer::CategoryEncoding& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  call.WarnIfMasked();
  const int64_t largest = options.num_tokens() - 1;
  const GraphValue ids =
      graph.Call("gradmesh.check_range",
                 {{"x", graph.Cast(padding::Fill(graph, x, 0), v1::INT64)},
                  {"smallest", 0},
                  {"largest", largest},
                  {"feature", call.inputs()[0].feature},
                  {"rule", absl::StrCat("its num_tokens allows only ids from 0 to ", largest)}},
                 x.shape, v1::INT64);
  return EncodeIds(graph, ids, options.num_tokens(), options.output_mode());
}

absl::StatusOr<GraphValue> Masking(const LayerCall& call, const v1::Layer::Masking& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput(2));
  padding::NeedEqualLengths(graph, x.shape.back());
  const GraphValue differs =
      graph.Op("aten.ne.Scalar", {x, options.mask_value()}, x.shape, v1::BOOL);
  const GraphValue mask =
      graph.Op("aten.any.dim", {differs, -1}, WithoutAxis(x.shape, -1), v1::BOOL);
  GraphValue y = graph.Op("aten.where.ScalarOther", {graph.Unsqueeze(mask, -1), x, 0.0}, x.shape);
  y.mask = mask.id;
  return y;
}

}  // namespace gradmesh::layers
