#include "common/compiler/rewrites/row_forms.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include <functional>
#include "absl/container/flat_hash_map.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/rewrites/graph_editor.h"

namespace gradmesh {
namespace {

// Several items of each value must fit in a core's cache at once.
constexpr double kWidestItem = 32768;
// The same goes for the weight of a linear layer, with its transpose and its gradient.
constexpr double kLargestFusedWeight = 131072;
constexpr size_t kMostItemDimensions = 3;

RowForm FormOfOperator(std::string_view op) {
  using enum RowForm;
  static const auto* const forms = new absl::flat_hash_map<std::string_view, RowForm>{
      {"aten._to_copy.default", kCopy},
      {"aten.alias.default", kCopy},
      {"aten.clone.default", kCopy},
      {"aten.contiguous.default", kCopy},
      {"aten.to.dtype", kCopy},
      {"aten.expand.default", kExpand},
      {"aten.cat.default", kRearrange},
      {"aten.chunk.default", kRearrange},
      {"aten.index.Tensor", kRearrange},
      {"aten.index_select.default", kRearrange},
      {"aten.narrow.default", kRearrange},
      {"aten.permute.default", kRearrange},
      {"aten.select.int", kRearrange},
      {"aten.slice.Tensor", kRearrange},
      {"aten.split.Tensor", kRearrange},
      {"aten.split_with_sizes.default", kRearrange},
      {"aten.stack.default", kRearrange},
      {"aten.transpose.int", kRearrange},
      {"aten.unbind.int", kRearrange},
      {"aten.abs.default", kFunction},
      {"aten.exp.default", kFunction},
      {"aten.gelu.default", kFunction},
      {"aten.leaky_relu.default", kFunction},
      {"aten.neg.default", kFunction},
      {"aten.pow.Tensor_Scalar", kFunction},
      {"aten.reciprocal.default", kFunction},
      {"aten.relu.default", kFunction},
      {"aten.rsqrt.default", kFunction},
      {"aten.sigmoid.default", kFunction},
      {"aten.silu.default", kFunction},
      {"aten.sqrt.default", kFunction},
      {"aten.square.default", kFunction},
      {"aten.tanh.default", kFunction},
      {"aten.add.Scalar", kArithmetic},
      {"aten.add.Tensor", kArithmetic},
      {"aten.div.Scalar", kArithmetic},
      {"aten.div.Tensor", kArithmetic},
      {"aten.mul.Scalar", kArithmetic},
      {"aten.mul.Tensor", kArithmetic},
      {"aten.rsub.Scalar", kArithmetic},
      {"aten.sub.Scalar", kArithmetic},
      {"aten.sub.Tensor", kArithmetic},
      {"aten.masked_fill.Scalar", kSelect},
      {"aten.where.ScalarOther", kSelect},
      {"aten.where.self", kSelect},
      {"aten.mean.dim", kSum},
      {"aten.sum.dim_IntList", kSum},
      {"aten.layer_norm.default", kNormalize},
      {"aten.rms_norm.default", kNormalize},
      {"gradmesh.dropout", kDropout},
      {"lowered.packed_dropout", kDropout},
      {"gradmesh.linear", kLinear},
      {"aten.bmm.default", kProduct},
      {"aten.matmul.default", kProduct},
      {"aten.binary_cross_entropy_with_logits.default", kLoss},
      {"aten.mse_loss.default", kLoss},
      {"gradmesh.binary_crossentropy", kLoss},
      {"gradmesh.mse", kLoss},
      {"gradmesh.sparse_categorical_crossentropy", kLoss},
  };
  const auto found = forms->find(op);
  return found == forms->end() ? kNone : found->second;
}

double ItemWidth(const v1::Value& value) {
  double width = 1;
  for (const Dim& dim : ShapeOf(value)) width *= dim.varies() ? 1 : static_cast<double>(dim.size);
  return width;
}

bool HasFixedEnd(const v1::Value& value, int dimensions) {
  const Shape shape = ShapeOf(value);
  return std::ssize(shape) >= dimensions &&
         std::none_of(shape.end() - dimensions, shape.end(), std::mem_fn(&Dim::varies));
}

bool IsSupportedPower(const v1::Argument& exponent) {
  const double power = exponent.real() + static_cast<double>(exponent.integer());
  return power == 2 || power == 3 || power == 0.5 || power == -0.5 || power == -1;
}

// A mask's element follows from its position in the global batch, which must grow with the items.
bool IsSupportedDropout(const v1::Node& node, const v1::Value& x) {
  const v1::Argument& rate = ops::ArgumentOf(node, "rate");
  const int items = static_cast<int>(ItemsOf(x).size());
  const bool has_rows_first =
      x.has_row_dimension() && x.row_dimension() == 0 && HasFixedEnd(x, x.shape_size() - items);
  return !rate.has_value() && rate.real() + static_cast<double>(rate.integer()) < 1 &&
         (has_rows_first || !ops::Is(node, {"gradmesh.dropout"}));
}

bool IsSupportedLoss(const v1::Graph& graph, const v1::Node& node) {
  const std::vector<int> inputs = InputsOf(node);
  if (inputs.size() != 2) return false;
  const v1::Value& x = graph.values(inputs[0]);
  if (ops::IsAten(node.op())) {
    // The last argument says that the losses are not reduced.
    return node.arguments().rbegin()->has_integer() && node.arguments().rbegin()->integer() == 0;
  }
  const bool takes_logits =
      !ops::Has(node, v1::Trait::CROSS_ENTROPY) || ops::ArgumentOf(node, "from_logits").flag();
  return takes_logits && HasFixedEnd(x, 1) && !ItemsOf(x).empty();
}

// Checks what a form needs beyond items that agree.
bool HasSupportedArguments(const v1::Graph& graph, const v1::Node& node, RowForm form) {
  const std::vector<int> inputs = InputsOf(node);
  const v1::Value& x = graph.values(inputs[0]);
  const auto is_shared = [&](int value) { return ItemsOf(graph.values(value)).empty(); };
  const bool has_shared_rest = std::all_of(inputs.begin() + 1, inputs.end(), is_shared);
  switch (form) {
    case RowForm::kRearrange:
      return node.arguments(0).has_list() || has_shared_rest;
    case RowForm::kFunction:
      return !ops::Is(node, {"aten.pow"}) || IsSupportedPower(*node.arguments().rbegin());
    case RowForm::kNormalize:
      return has_shared_rest && node.arguments_size() > 1 &&
             HasFixedEnd(x, node.arguments(1).list().items_size());
    case RowForm::kDropout:
      return IsSupportedDropout(node, x);
    case RowForm::kLinear:
      return has_shared_rest && HasFixedEnd(x, 1) && graph.values(inputs[1]).shape_size() == 2 &&
             ItemWidth(graph.values(inputs[1])) <= kLargestFusedWeight;
    case RowForm::kProduct: {
      if (inputs.size() != 2) return false;
      const v1::Value& y = graph.values(inputs[1]);
      const auto batch = [](const v1::Value& value) {
        return WithoutAxis(WithoutAxis(ShapeOf(value), -1), -1);
      };
      return HasFixedEnd(x, 2) && HasFixedEnd(y, 2) && batch(x) == batch(y);
    }
    case RowForm::kLoss:
      return IsSupportedLoss(graph, node);
    default:
      return true;
  }
}

}  // namespace

Shape ItemsOf(const v1::Value& value) {
  Shape items = ShapeOf(value);
  std::erase_if(items, [](const Dim& dim) { return !dim.varies(); });
  return items;
}

RowForm RowFormOf(const v1::Graph& graph, const v1::Node& node) {
  const RowForm form = IsReshape(node) ? RowForm::kReshape : FormOfOperator(node.op());
  if (form == RowForm::kNone || InputsOf(node).empty()) return RowForm::kNone;
  const Shape items = ItemsOf(graph.values(node.results(0)));
  const auto has_items = [&](int id) { return ItemsOf(graph.values(id)) == items; };
  const auto is_small = [&](int id) {
    const double width = ItemWidth(graph.values(id));
    return width >= 1 && width <= (has_items(id) ? kWidestItem : kLargestFusedWeight);
  };
  const auto is_computable = [&](int id) {
    const v1::DataType type = graph.values(id).type();
    return has_items(id) && is_small(id) && (type == v1::FLOAT32 || type == v1::BFLOAT16);
  };
  const auto is_readable = [&](int id) {
    const v1::Value& value = graph.values(id);
    // The sizes of a reshape follow from its result, and a packed dropout reads its length.
    if (value.form() != v1::Value::TENSOR) {
      return form == RowForm::kReshape || form == RowForm::kExpand || form == RowForm::kDropout;
    }
    const v1::DataType type = value.type();
    const bool is_mask = type == v1::BOOL && form != RowForm::kRearrange;
    return (has_items(id) || ItemsOf(value).empty()) && is_small(id) &&
           (type == v1::FLOAT32 || type == v1::BFLOAT16 || type == v1::INT64 || is_mask);
  };
  const std::vector<int> inputs = InputsOf(node);
  const bool fits = !items.empty() && items.size() <= kMostItemDimensions &&
                    std::ranges::all_of(node.results(), is_computable) &&
                    std::ranges::all_of(inputs, is_readable) &&
                    std::ranges::any_of(inputs, has_items) &&
                    HasSupportedArguments(graph, node, form);
  return fits ? form : RowForm::kNone;
}

}  // namespace gradmesh
