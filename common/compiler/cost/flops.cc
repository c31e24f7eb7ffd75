#include "common/compiler/cost/flops.h"

#include <algorithm>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

class FlopCounter {
 public:
  FlopCounter(const v1::Program& program, int model_ranks)
      : graph_(program.graph()), model_ranks_(model_ranks) {
    for (const int variable : VariableOfValues(program)) {
      has_gradient_.push_back(variable >= 0 && program.variables(variable).trainable());
    }
  }

  double PerElement(const v1::Node& node) {
    double flops = 2 * ProductsPerElement(node);
    for (const v1::Node& inner : node.body().nodes()) {
      flops += PerElement(inner) * Elements(inner.results(0)) / Elements(node.results(0));
    }
    const std::vector<int> inputs = InputsOf(node);
    const bool has_gradient =
        !ops::Has(node, v1::Trait::STOPS_GRADIENT) &&
        std::ranges::any_of(inputs, [&](int id) -> bool { return has_gradient_[id]; });
    for (const int result : node.results()) has_gradient_[result] = has_gradient;
    return flops;
  }

 private:
  double Size(int value, int dimension) const {
    const v1::Value& tensor = graph_.values(value);
    const int d = dimension < 0 ? dimension + tensor.shape_size() : dimension;
    if (d < 0 || d >= tensor.shape_size()) return 1;
    const bool is_split = tensor.has_split_dimension() && tensor.split_dimension() == d;
    return std::max<double>(1, tensor.shape(d).size()) / (is_split ? model_ranks_ : 1);
  }

  double Elements(int value) const {
    double elements = 1;
    for (int d = 0; d < graph_.values(value).shape_size(); ++d) elements *= Size(value, d);
    return elements;
  }

  // The backward pass multiplies once more for each of the two operands that has a gradient.
  double Passes(int a, int b) const {
    return 1 + (has_gradient_[a] ? 1 : 0) + (has_gradient_[b] ? 1 : 0);
  }

  double ProductsPerElement(const v1::Node& node) const {
    const std::vector<int> inputs = InputsOf(node);
    if (inputs.size() < 2) return 0;
    const int x = inputs[0];
    const int weight = inputs[1];
    const double passes = Passes(x, weight);
    if (ops::Is(node, {"gradmesh.linear", "gradmesh.grouped_linear", "gradmesh.to_heads",
                       "aten.bmm", "aten.matmul", "aten.mm"})) {
      return passes * Size(x, -1);
    }
    if (ops::Is(node, {"gradmesh.from_heads"})) return passes * Size(x, 1) * Size(x, -1);
    if (ops::Is(node, {"lowered.linear_crossentropy"})) return passes * Elements(weight);
    if (ops::Is(node, {"gradmesh.convolution"})) {
      return passes * Elements(weight) / Size(weight, -1);
    }
    if (ops::Is(node, {"aten.conv1d", "aten.conv2d", "aten.conv3d", "lowered.conv2d"})) {
      return passes * Elements(weight) / Size(weight, 0);
    }
    if (ops::DefinitionOf(node).rows() != v1::RowRule::RECURRENT) return 0;
    const int recurrent = inputs[2];
    return (passes * Elements(weight) + 3 * Elements(recurrent)) / Size(recurrent, 0);
  }

  const v1::Graph& graph_;
  const int model_ranks_;
  std::vector<bool> has_gradient_;
};

}  // namespace

std::vector<double> FlopsPerElement(const v1::Program& program, int model_ranks) {
  FlopCounter counter(program, model_ranks);
  std::vector<double> flops;
  for (const v1::Node& node : program.graph().nodes()) flops.push_back(counter.PerElement(node));
  return flops;
}

}  // namespace gradmesh
