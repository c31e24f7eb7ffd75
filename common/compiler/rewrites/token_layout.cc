#include "common/compiler/rewrites/token_layout.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <string_view>

#include <ranges>
#include <span>
#include "absl/strings/str_replace.h"
#include "common/base/box.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/sizes.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/rewrites/graph_editor.h"

namespace gradmesh {
namespace {

// Layouts are worked out on numbers, for the longest rows and for this many of them.
constexpr int64_t kNominalRows = 2;

int64_t StrideOf(std::span<const int64_t> sizes, TokenLayout::Axis axis) {
  return axis.inner * Product(sizes.subspan(axis.dimension + 1));
}

// Finds the dimension that holds an axis with this stride and extent.
std::optional<TokenLayout::Axis> AxisAt(std::span<const int64_t> sizes, int64_t stride,
                                        int64_t extent) {
  for (int d = 0; d < std::ssize(sizes); ++d) {
    const int64_t unit = StrideOf(sizes, {d});
    if (unit > 0 && stride % unit == 0 && sizes[d] % (stride / unit * extent) == 0) {
      return TokenLayout::Axis{d, stride / unit};
    }
  }
  return std::nullopt;
}

// Returns the position of the argument that lists the dimensions along which a node works.
std::optional<int> PositionOfDimensions(const v1::Node& node) {
  if (ops::DefinitionOf(node).sharding() == v1::ShardingRule::ALONG_DIM) {
    return ops::PositionOf(ops::DefinitionOf(node), "dim");
  }
  if (node.op() == "aten.linalg_vector_norm.default") return 2;
  for (const std::string_view op :
       {"aten._log_softmax.default", "aten._softmax.default", "aten.amax.default",
        "aten.glu.default", "aten.log_softmax.int", "aten.logsumexp.default", "aten.mean.dim",
        "aten.softmax.int", "aten.stack.default", "aten.std.correction", "aten.sum.dim_IntList",
        "aten.var.correction"}) {
    if (node.op() == op) return 1;
  }
  return std::nullopt;
}

// Maps the dimensions of a result to those of an input, for a node that works along `along`. The
// node may add or remove these dimensions, and so they count in the tensor of the higher rank.
std::optional<std::vector<int>> SourcesBeside(const std::vector<int>& along, int from, int to) {
  std::vector<int> sources;
  int source = 0;
  for (int d = 0; d < std::max(from, to); ++d) {
    const bool is_along = std::ranges::count(along, d) > 0;
    if (!is_along || to >= from) sources.push_back(is_along ? -1 : source);
    if (!is_along || from >= to) ++source;
  }
  if (std::ssize(sources) != to || source != from) return std::nullopt;
  return sources;
}

std::optional<std::vector<int>> ListedDimensions(const v1::Argument& argument, int rank) {
  std::vector<int> dimensions;
  for (int i = 0; i < std::max(1, argument.list().items_size()); ++i) {
    const auto dimension = DimensionArgument(
        i < argument.list().items_size() ? argument.list().items(i) : argument, rank);
    if (!dimension) return std::nullopt;
    dimensions.push_back(*dimension);
  }
  return dimensions;
}

// Maps each dimension of a node's results to that of its first input from which it comes unchanged,
// or to -1. Returns nothing if no rule is known.
std::optional<std::vector<int>> SourcesOf(const v1::Node& node, int from, int to) {
  const auto argument = [&](int position) {
    return position < node.arguments_size() ? node.arguments(position) : v1::Argument();
  };
  const auto last = [&](int count) {
    std::vector<int> along(std::min(count, from));
    std::iota(along.begin(), along.end(), from - std::ssize(along));
    return SourcesBeside(along, from, to);
  };
  if (ops::Is(node, {"gradmesh.linear", "gradmesh.sparse_categorical_crossentropy"})) {
    return last(1);
  }
  if (ops::DefinitionOf(node).rows() == v1::RowRule::NORMALIZED_SHAPE) {
    return last(argument(1).list().items_size());
  }
  if (ops::Is(node, {"gradmesh.to_heads"})) return std::vector{0, -1, 1, -1};
  if (ops::Is(node, {"gradmesh.from_heads"})) return std::vector{0, 2, -1};
  if (ops::Is(node, {"aten.permute"})) return ListedDimensions(argument(1), from);
  if (node.op() == "aten.transpose.int") {
    const auto first = DimensionArgument(argument(1), from);
    const auto second = DimensionArgument(argument(2), from);
    if (!first || !second) return std::nullopt;
    std::vector<int> sources(from);
    std::iota(sources.begin(), sources.end(), 0);
    std::swap(sources[*first], sources[*second]);
    return sources;
  }
  const std::optional<int> position = PositionOfDimensions(node);
  const auto along =
      position ? ListedDimensions(argument(*position), std::max(from, to)) : std::nullopt;
  return along ? SourcesBeside(*along, from, to) : std::nullopt;
}

}  // namespace

std::optional<TokenLayout> Sequences::Along(int value, int dimension) const {
  const v1::Value& tensor = graph_.values(value);
  const Shape shape = ShapeOf(tensor);
  const TokenLayout layout = {{tensor.row_dimension()}, {dimension}};
  const bool fits = dimension < std::ssize(shape) && shape[dimension] == length_ &&
                    shape[tensor.row_dimension()] == Dim::Rows() && Fits(value, layout);
  return fits ? std::optional(layout) : std::nullopt;
}

std::optional<TokenLayout> Sequences::Leading(int value) const {
  const v1::Value& tensor = graph_.values(value);
  if (const auto apart = Along(value, tensor.row_dimension() == 0 ? 1 : 0)) return apart;
  if (tensor.shape().empty() || tensor.has_interleaved_rows()) return std::nullopt;
  const auto bare = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{"(", ""}, {")", ""}, {" ", ""}});
  };
  const std::string merged = bare(tensor.shape(0).symbol());
  const TokenLayout layout = {{0, length_.size}, {0}};
  const bool fits = (merged == bare(Dim::Rows().Times(length_).symbol) ||
                     merged == bare(length_.Times(Dim::Rows()).symbol)) &&
                    tensor.shape(0).size() == length_.size && Fits(value, layout);
  return fits ? std::optional(layout) : std::nullopt;
}

TokenFactors Sequences::FactorsOf(int value, const TokenLayout& layout) const {
  const std::vector<int64_t> sizes = NominalSizes(value);
  const int64_t row = StrideOf(sizes, layout.rows);
  const int64_t position = StrideOf(sizes, layout.positions);
  if (row > position) {
    return {Product(sizes) / (row * kNominalRows), row / (position * length_.size), position};
  }
  return {Product(sizes) / (position * length_.size), position / (row * kNominalRows), row, true};
}

int64_t Sequences::FixedSize(int value, const TokenLayout& layout, int dimension) const {
  return graph_.values(value).shape(dimension).size() /
         (dimension == layout.positions.dimension ? length_.size : 1);
}

std::optional<TokenInputs> Sequences::InputsOf(const v1::Node& node,
                                               const TokenLayout& results) const {
  const std::vector<int> inputs = gradmesh::InputsOf(node);
  if (inputs.empty() ||
      !std::ranges::all_of(node.results(), [&](int result) { return Fits(result, results); })) {
    return std::nullopt;
  }
  const v1::Operator& definition = ops::DefinitionOf(node);
  if (definition.rows() == v1::RowRule::DROPOUT) {
    // The kernel finds an element's position in the padded tensor from the number of its token.
    const TokenFactors factors = FactorsOf(node.results(0), results);
    if (factors.before > 1 || factors.between > 1 ||
        graph_.values(inputs[0]).has_interleaved_rows()) {
      return std::nullopt;
    }
    return OfElementwise(node, results);
  }
  if (ops::IsAten(node.op()) && (definition.sharding() == v1::ShardingRule::ELEMENTWISE ||
                                 definition.sharding() == v1::ShardingRule::EXPAND)) {
    return OfElementwise(node, results);
  }
  if (IsReshape(node)) {
    const std::optional<TokenLayout> before = BeforeReshape(node, results);
    return before ? std::optional(TokenInputs{{{inputs[0], *before}}}) : std::nullopt;
  }
  const auto sources = SourcesOf(node, graph_.values(inputs[0]).shape_size(),
                                 graph_.values(node.results(0)).shape_size());
  return sources ? Through(*sources, node, results) : std::nullopt;
}

std::vector<int64_t> Sequences::NominalSizes(int value) const {
  const v1::Value& tensor = graph_.values(value);
  std::vector<int64_t> sizes;
  for (const v1::Dimension& dimension : tensor.shape()) sizes.push_back(dimension.size());
  sizes[tensor.row_dimension()] *= kNominalRows;
  return sizes;
}

// A layout fits only if B and T account for all that is dynamic in the value's shape.
bool Sequences::Fits(int value, const TokenLayout& layout) const {
  const v1::Value& tensor = graph_.values(value);
  if (tensor.form() != v1::Value::TENSOR || !tensor.has_row_dimension() ||
      tensor.row_dimension() != layout.rows.dimension ||
      layout.positions.dimension >= tensor.shape_size()) {
    return false;
  }
  double elements = 1;
  for (int d = 0; d < tensor.shape_size(); ++d) {
    std::vector<std::string> names = NamesIn(tensor.shape(d).symbol());
    const bool has_rows = std::erase(names, kRowsSymbol) > 0;
    const bool has_positions = d == layout.positions.dimension;
    const int64_t size = tensor.shape(d).size();
    if (size <= 0 || has_rows != (d == layout.rows.dimension) ||
        (has_positions && size % length_.size != 0) ||
        names != (has_positions ? NamesIn(length_.symbol) : std::vector<std::string>())) {
      return false;
    }
    elements *= static_cast<double>(size);
  }
  // A larger tensor could overflow the strides.
  return elements < 0x1p50;
}

std::optional<TokenInputs> Sequences::OfElementwise(const v1::Node& node,
                                                    const TokenLayout& results) const {
  const Shape result = ShapeOf(graph_.values(node.results(0)));
  const int rows = results.rows.dimension;
  const int positions = results.positions.dimension;
  TokenInputs found;
  for (const int input : gradmesh::InputsOf(node)) {
    Shape shape = ShapeOf(graph_.values(input));
    if (shape.size() > result.size()) return std::nullopt;
    const bool has_same_rank = shape.size() == result.size();
    shape.insert(shape.begin(), result.size() - shape.size(), 1);
    for (size_t d = 0; d < shape.size(); ++d) {
      if (shape[d] != result[d] && shape[d] != 1) return std::nullopt;
    }
    if (shape[rows] == 1 && shape[positions] == 1) continue;
    found.layouts[input] = results;
    if (has_same_rank && shape[rows] != 1 && shape[positions] != 1) {
      if (!Fits(input, results)) return std::nullopt;
    } else if (result[rows] == Dim::Rows() && result[positions] == length_) {
      found.broadcast.push_back(input);
    } else {
      return std::nullopt;
    }
  }
  return found.layouts.size() > found.broadcast.size() ? std::optional(found) : std::nullopt;
}

// A reshape keeps the strides of the rows and of the positions.
std::optional<TokenLayout> Sequences::BeforeReshape(const v1::Node& node,
                                                    const TokenLayout& results) const {
  const int input = node.arguments(0).value();
  const v1::Value& tensor = graph_.values(input);
  // The sizes must be safe to multiply before the layout is known.
  const auto has_positions = [&](int d) { return Fits(input, {{tensor.row_dimension()}, {d}}); };
  if (std::ranges::none_of(std::views::iota(0, tensor.shape_size()), has_positions)) {
    return std::nullopt;
  }
  const std::vector<int64_t> from = NominalSizes(input);
  const std::vector<int64_t> to = NominalSizes(node.results(0));
  const auto rows = AxisAt(from, StrideOf(to, results.rows), kNominalRows);
  const auto positions = AxisAt(from, StrideOf(to, results.positions), length_.size);
  if (!rows || !positions || Product(from) != Product(to) || !Fits(input, {*rows, *positions})) {
    return std::nullopt;
  }
  return TokenLayout{*rows, *positions};
}

std::optional<TokenInputs> Sequences::Through(const std::vector<int>& sources, const v1::Node& node,
                                              const TokenLayout& results) const {
  TokenLayout layout = results;
  for (TokenLayout::Axis* axis : {&layout.rows, &layout.positions}) {
    if (axis->dimension >= std::ssize(sources) || sources[axis->dimension] < 0) return std::nullopt;
    axis->dimension = sources[axis->dimension];
  }
  const std::vector<int> inputs = gradmesh::InputsOf(node);
  // The labels of a cross-entropy and all tensors of a list come token by token too.
  const bool has_weights =
      !node.arguments(0).has_list() && !ops::Has(node, v1::Trait::CROSS_ENTROPY);
  TokenInputs found;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const v1::Value& input = graph_.values(inputs[i]);
    if (i > 0 && (has_weights || input.form() == v1::Value::SCALAR)) {
      if (input.has_row_dimension()) return std::nullopt;
    } else if (Fits(inputs[i], layout)) {
      found.layouts[inputs[i]] = layout;
    } else {
      return std::nullopt;
    }
  }
  return found;
}

}  // namespace gradmesh
