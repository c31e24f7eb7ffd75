// Runs the body of a `lowered.fused_rows` node as one row program (kernels/cpu/row_program.h). If a
// call does not suit that, the kernel gives no results, and the interpreter runs the body instead.
#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include <iterator>
#include <ranges>
#include "ATen/EmptyTensor.h"
#include "ATen/TensorOperators.h"
#include "ATen/ops/empty.h"
#include "common/compiler/ir/analysis.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/labels.h"
#include "worker/rank/ops/manual_gradient.h"
#include "worker/rank/ops/random_stream.h"
#include "worker/rank/ops/row_builder.h"
#include "worker/rank/ops/row_translator.h"

namespace gradmesh::rank {
namespace {

using kernels::RowArguments;

// Converts between a tensor and the form that a row program takes, which has the items first.
class ItemLayout {
 public:
  explicit ItemLayout(const v1::Value& value)
      : shape_(RowBuilder::ShapeOf(value)),
        dimensions_(RowBuilder::ItemDimensionsOf(value)),
        first_(dimensions_.size()),
        type_(ToScalarType(value.type())) {
    std::iota(first_.begin(), first_.end(), 0);
  }

  // Returns whether a tensor has the stated shape and type. `items` takes the sizes of the dynamic
  // dimensions from the first tensor that has them.
  bool Describes(const at::Tensor& x, std::vector<int64_t>& items) const {
    if (x.dim() != std::ssize(shape_) || (x.scalar_type() != type_ && x.is_floating_point())) {
      return false;
    }
    if (items.empty()) {
      for (const int64_t d : dimensions_) items.push_back(x.size(d));
    }
    return x.sizes().equals(ShapeFor(items));
  }

  // Works under autograd.
  at::Tensor WithItemsFirst(const at::Tensor& x) const {
    const at::Tensor moved = dimensions_ == first_ ? x : x.movedim(dimensions_, first_);
    const bool keeps_type =
        x.scalar_type() == at::kFloat || (x.scalar_type() == at::kBFloat16 && !dimensions_.empty());
    return (keeps_type ? moved : moved.to(at::kFloat)).contiguous();
  }

  // Returns a tensor of the stated shape whose memory has the items first.
  at::Tensor Empty(const std::vector<int64_t>& items) const {
    std::vector<int64_t> shape = ShapeFor(items);
    if (dimensions_ == first_) return at::empty(shape, type_);
    for (const int64_t d : dimensions_ | std::views::reverse) shape.erase(shape.begin() + d);
    shape.insert(shape.begin(), items.begin(), items.end());
    return at::empty(shape, type_).movedim(first_, dimensions_);
  }

 private:
  std::vector<int64_t> ShapeFor(const std::vector<int64_t>& items) const {
    std::vector<int64_t> shape = shape_;
    for (size_t i = 0; i < dimensions_.size(); ++i) shape[dimensions_[i]] = items[i];
    return shape;
  }

  std::vector<int64_t> shape_;
  std::vector<int64_t> dimensions_;
  std::vector<int64_t> first_;
  at::ScalarType type_;
};

RowArguments::Tensor MemoryOf(const at::Tensor& values, const at::Tensor& gradient) {
  return {values.defined() ? values.data_ptr() : nullptr,
          gradient.defined() ? gradient.data_ptr() : nullptr,
          (values.defined() ? values : gradient).scalar_type() == at::kBFloat16};
}

// Holds the inputs of one call of a row program, without autograd's history.
struct RowCall {
  // Writes `results` unless that is empty. If there are `seeds`, which are the gradients of the
  // results with their items first, it returns the gradients of the inputs.
  Tensors Run(const Tensors& results, const Tensors& seeds) const {
    RowArguments arguments = {.items = items, .draws = draws};
    Tensors gradients(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!seeds.empty() && needs_gradient[i]) {
        gradients[i] = at::detail::empty_cpu(inputs[i].sizes(), inputs[i].scalar_type());
      }
      arguments.inputs.push_back(MemoryOf(inputs[i], gradients[i]));
    }
    for (size_t i = 0; i < translation->program.outputs.size(); ++i) {
      arguments.outputs.push_back(MemoryOf(results.empty() ? at::Tensor() : results[i],
                                           seeds.empty() ? at::Tensor() : seeds[i]));
    }
    kernels::RunRowProgram(translation->program, arguments);
    return gradients;
  }

  std::shared_ptr<const RowTranslation> translation;
  int64_t items = 0;
  Tensors inputs;
  std::vector<bool> needs_gradient;
  std::vector<RowArguments::Draw> draws;
  // The draws point into these tensors.
  Tensors drawn_items;
};

class FusedRowsKernel {
 public:
  explicit FusedRowsKernel(const Binding& binding)
      : graph_(binding.graph), node_(binding.node()), index_inputs_(IndexInputsOf(graph_, node_)) {
    for (const int input : InputsOf(node_)) {
      positions_.emplace(input, input_layouts_.size());
      input_layouts_.emplace_back(graph_.values(input));
    }
    for (const int result : node_.results()) result_layouts_.emplace_back(graph_.values(result));
    for (const v1::Node& node : node_.body().nodes()) {
      if (ops::DefinitionOf(node).rows() != v1::RowRule::DROPOUT) continue;
      const Binding inner = binding.For(node);
      streams_.emplace(&node, RandomStream(inner, inner.value("x")));
    }
  }

  absl::StatusOr<torch::jit::Stack> operator()(Pass& pass, ListArgument<c10::IValue> inputs,
                                               ListArgument<int64_t> objectives) const {
    RowCall call = {Translation(inputs, pass.training)};
    if (call.translation == nullptr) return torch::jit::Stack();
    std::vector<int64_t> items;
    Tensors sources;
    for (const int id : call.translation->inputs) {
      const at::Tensor& input = Input(inputs, id).toTensor();
      const ItemLayout& layout = input_layouts_[positions_.at(id)];
      if (!layout.Describes(input, items)) return torch::jit::Stack();
      sources.push_back(layout.WithItemsFirst(input));
      call.needs_gradient.push_back(NeedsGradient(sources.back()));
    }
    call.items = Product(items);
    if (call.items == 0 || !AddDraws(pass, inputs, call)) return torch::jit::Stack();
    for (const auto& [label, classes] : call.translation->labels) {
      // The plain operator then reports the label, in the name of its own layer.
      if (!CheckLabels(Input(inputs, label).toTensor(), classes).ok()) return torch::jit::Stack();
    }
    Tensors results;
    for (const ItemLayout& layout : result_layouts_) results.push_back(layout.Empty(items));
    BackwardPass backward;
    if (objectives.size() > 0 && std::ranges::count(call.needs_gradient, true) > 0) {
      call.inputs = sources;
      backward = Known(call.Run(results, Seeds(pass, inputs, objectives, results)));
    } else {
      std::ranges::transform(sources, std::back_inserter(call.inputs), Detached);
      call.Run(results, {});
      backward = [this, call = std::move(call)](const Tensors& gradients) {
        return call.Run({}, WithItemsFirst(gradients));
      };
    }
    results = WithGradient(sources, std::move(results), std::move(backward));
    return torch::jit::Stack(results.begin(), results.end());
  }

 private:
  const c10::IValue& Input(ListArgument<c10::IValue> inputs, int id) const {
    return inputs.items[positions_.at(id)];
  }

  // Returns null if the body has no row program. The indices of a body rarely change.
  std::shared_ptr<const RowTranslation> Translation(ListArgument<c10::IValue> inputs,
                                                    bool training) const {
    const auto is_same = [&](int id) {
      return indices_.at(id).equal(Input(inputs, id).toTensor());
    };
    if (std::exchange(has_tried_, true) && std::ranges::all_of(index_inputs_, is_same)) {
      return translation_;
    }
    for (const int id : index_inputs_) indices_[id] = Input(inputs, id).toTensor().clone();
    std::optional<RowTranslation> made = TranslateRows(graph_, node_, indices_, training);
    translation_ = made ? std::make_shared<RowTranslation>(*std::move(made)) : nullptr;
    return translation_;
  }

  // Returns false if a dropout's tokens are not the items.
  bool AddDraws(const Pass& pass, ListArgument<c10::IValue> inputs, RowCall& call) const {
    const Batch& batch = pass.batch;
    for (const auto& instruction : call.translation->program.instructions) {
      if (instruction.op != kernels::RowProgram::Op::kDropout) continue;
      const v1::Node& node = *call.translation->dropouts[instruction.draw];
      const int64_t width = call.translation->program.registers[instruction.a].width;
      RowArguments::Draw& draw =
          call.draws.emplace_back(RowArguments::Draw{streams_.at(&node).Key(pass)});
      if (ops::Is(node, {"gradmesh.dropout"})) {
        draw.first = batch.share.begin * (call.items / batch.tensor_rows()) * width;
        continue;
      }
      const v1::Argument& given = ops::ArgumentOf(node, "length");
      const int64_t length =
          given.has_value() ? Input(inputs, given.value()).toInt() : given.integer();
      at::Tensor tokens = Input(inputs, ops::ArgumentOf(node, "tokens").value()).toTensor();
      if (tokens.numel() != call.items) return false;
      if (ops::ArgumentOf(node, "positions_first").flag()) {
        tokens = tokens.remainder(length) * batch.global_rows + tokens.floor_divide(length);
        draw.first = batch.share.begin * width;
      } else {
        draw.first = batch.share.begin * length * width;
      }
      draw.items = DataOf<int64_t>(call.drawn_items.emplace_back(std::move(tokens)));
    }
    return true;
  }

  Tensors Seeds(const Pass& pass, ListArgument<c10::IValue> inputs,
                ListArgument<int64_t> objectives, const Tensors& results) const {
    Tensors seeds;
    for (size_t i = 0; i < results.size(); ++i) {
      const v1::Objective& objective = graph_.objectives(static_cast<int>(objectives[i]));
      seeds.push_back(pass.LossGradient(objectives[i], results[i].sizes(),
                                        objective.has_sample_weight()
                                            ? Input(inputs, objective.sample_weight()).toTensor()
                                            : at::Tensor()));
    }
    return WithItemsFirst(seeds);
  }

  Tensors WithItemsFirst(Tensors gradients) const {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined()) gradients[i] = result_layouts_[i].WithItemsFirst(gradients[i]);
    }
    return gradients;
  }

  const v1::Graph& graph_;
  const v1::Node& node_;
  const std::vector<int> index_inputs_;
  // Each input of the node maps to its position in the list of inputs.
  std::map<int, size_t> positions_;
  std::vector<ItemLayout> input_layouts_;
  std::vector<ItemLayout> result_layouts_;
  std::map<const v1::Node*, RandomStream> streams_;
  // The translation holds for these indices.
  mutable std::shared_ptr<const RowTranslation> translation_;
  mutable std::map<int, at::Tensor> indices_;
  mutable bool has_tried_ = false;
};

}  // namespace

void AddFusedRowsKernel(KernelRegistry& kernels) {
  kernels.Add<FusedRowsKernel>("lowered.fused_rows");
}

}  // namespace gradmesh::rank
