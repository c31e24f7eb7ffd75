#include "common/compiler/layers/activations.h"

#include <map>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/padding.h"

namespace gradmesh {
namespace {

struct AtenCall {
  std::string_view op;
  std::vector<Arg> options;
};

const std::map<std::string, AtenCall>& Activations() {
  static const auto* const activations = new std::map<std::string, AtenCall>{
      {"celu", {"aten.celu.default"}},
      {"elu", {"aten.elu.default"}},
      {"exponential", {"aten.exp.default"}},
      {"gelu", {"aten.gelu.default"}},
      {"hard_sigmoid", {"aten.hardsigmoid.default"}},
      {"hard_silu", {"aten.hardswish.default"}},
      {"hard_swish", {"aten.hardswish.default"}},
      {"hard_tanh", {"aten.hardtanh.default"}},
      {"leaky_relu", {"aten.leaky_relu.default", {0.2}}},
      {"linear", {}},
      {"log_sigmoid", {"aten.log_sigmoid.default"}},
      {"log_softmax", {"aten.log_softmax.int", {-1}}},
      {"mish", {"aten.mish.default"}},
      {"relu", {"aten.relu.default"}},
      {"relu6", {"aten.relu6.default"}},
      {"selu", {"aten.selu.default"}},
      {"sigmoid", {"aten.sigmoid.default"}},
      {"silu", {"aten.silu.default"}},
      {"softmax", {"aten.softmax.int", {-1}}},
      {"softplus", {"aten.softplus.default"}},
      {"swish", {"aten.silu.default"}},
      {"tanh", {"aten.tanh.default"}},
  };
  return *activations;
}

}  // namespace

absl::StatusOr<GraphValue> Activate(GraphBuilder& graph, const std::string& name,
                                    const GraphValue& x) {
  const auto found = Activations().find(name);
  if (found == Activations().end()) {
    std::vector<std::string> names;
    for (const auto& [known, call] : Activations()) names.push_back(known);
    return BadInput("unknown activation ", Quoted(name), "; ", Suggest(name, names));
  }
  const AtenCall& call = found->second;
  if (call.op.empty()) return x;
  if (name.ends_with("softmax") && x.rank() < 2) {
    return BadInput(name, " needs a dimension besides the rows, but got ", FormatShape(x.shape));
  }
  if (name.ends_with("softmax")) padding::NeedEqualLengths(graph, x.shape.back());
  std::vector<Arg> arguments = {x};
  arguments.insert(arguments.end(), call.options.begin(), call.options.end());
  GraphValue y = graph.Op(call.op, arguments, x.shape);
  y.mask = x.mask;
  if (name == "sigmoid" || name == "softmax") {
    y.activation = name;
    y.logits = x.id;
  }
  return y;
}

}  // namespace gradmesh
