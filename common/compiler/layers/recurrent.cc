#include <span>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"
#include "common/compiler/layers/tensors.h"
#include "common/job/reflection.h"

namespace gradmesh::layers {
namespace {

// Describes one pass over a sequence. A bidirectional layer makes two.
struct Direction {
  std::string name;  // The name is empty, "forward" or "backward".
  bool reversed;
  bool zero_padding;
  std::span<const GraphValue> initial_state;
};

int StateCount(const std::string& cell) { return cell == "lstm" ? 2 : 1; }
int GateCount(const std::string& cell) { return cell == "lstm" ? 4 : cell == "gru" ? 3 : 1; }

absl::Status CheckInitialState(const LayerCall& call, int count, int64_t units) {
  if (!call.initial_state().empty() && call.initial_state().size() != count) {
    return BadInput("its initial_state has ", Counted(std::ssize(call.initial_state()), "item"),
                    ", but needs ", count);
  }
  const Shape wanted = {call.inputs()[0].shape[0], units};
  for (const GraphValue& state : call.initial_state()) {
    if (state.shape != wanted || state.sparse || state.type != v1::FLOAT32) {
      return BadInput("an initial_state has the shape ", FormatShape(state.shape),
                      ", but must be numbers of shape ", FormatShape(wanted));
    }
  }
  return absl::OkStatus();
}

GraphValue Reversed(GraphBuilder& graph, const GraphValue& tensor) {
  return graph.Op("aten.flip.default", {tensor, std::vector{1}}, tensor.shape, tensor.type);
}

absl::StatusOr<GraphValue> Run(const LayerCall& call, const std::string& cell,
                               const v1::Layer::Recurrent& options, const Direction& direction) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(GraphValue x, call.OnlyInput(3));
  if (x.rank() != 3) {
    return BadInput("it needs input of shape [B, steps, features], but got ",
                    call.DescribeInput(0));
  }
  GM_ASSIGN_OR_RETURN(const int64_t width, call.FixedSize(0, -1));
  const bool is_lstm = cell == "lstm";
  const bool resets_after = cell == "gru" && options.reset_after();
  const int64_t units = options.units();
  const int64_t gates = GateCount(cell) * units;
  const std::string prefix = direction.name.empty() ? "" : direction.name + "/";
  GM_ASSIGN_OR_RETURN(const GraphValue kernel,
                      call.Weight(prefix + "kernel", {width, gates},
                                  {options.kernel_initializer(), options.kernel_regularizer()}));
  GM_ASSIGN_OR_RETURN(
      const GraphValue recurrent,
      call.Weight(prefix + "recurrent_kernel", {units, gates},
                  {options.recurrent_initializer(), options.recurrent_regularizer()}));
  GM_ASSIGN_OR_RETURN(
      const std::optional<GraphValue> bias,
      call.WeightIf(
          options.use_bias(), prefix + "bias",
          resets_after ? std::vector<int64_t>{2, gates} : std::vector{gates},
          {.initializer = options.bias_initializer(),
           .regularizer = options.bias_regularizer(),
           .ones = is_lstm && options.unit_forget_bias() ? Range{units, 2 * units} : Range{}}));

  const int output_mask = x.mask;
  std::optional<GraphValue> mask = padding::StepMask(graph, x);
  const bool drops_state = options.recurrent_dropout() > 0;
  if (options.dropout() > 0 && !drops_state) {
    x = Combined(graph, "aten.mul.Tensor", x,
                 DropoutFactors(graph, x, {1, width}, options.dropout()));
  }
  if (direction.reversed) {
    x = Reversed(graph, x);
    if (mask) mask = Reversed(graph, *mask);
  }
  const Shape state_shape = {x.shape[0], units};
  std::vector<NamedArg> arguments = {
      {"cell", cell == "gru" && !resets_after ? "gru_reset_before" : cell},
      {"x", x},
      {"kernel", kernel},
      {"recurrent_kernel", recurrent},
      {"bias", bias},
      {"mask", mask},
      {"states", std::vector(direction.initial_state.begin(), direction.initial_state.end())},
      {"activation", options.activation()},
      {"recurrent_activation", options.recurrent_activation()}};
  // With recurrent dropout, Keras draws a mask for each gate, of the input as well as of the state.
  if (drops_state && options.dropout() > 0) {
    arguments.push_back(
        {"input_factors", DropoutFactors(graph, x, {GateCount(cell), width}, options.dropout())});
  }
  if (drops_state) {
    arguments.push_back({"state_factors", DropoutFactors(graph, x, {GateCount(cell), units},
                                                         options.recurrent_dropout())});
  }
  GraphValue y = graph.Call(drops_state ? "gradmesh.recurrent_with_dropout" : "gradmesh.recurrent",
                            arguments, WithLast(x.shape, units));
  for (int i = 0; i < StateCount(cell); ++i) {
    const GraphValue state = graph.AddResult(state_shape);
    if (options.return_state()) {
      call.PublishState(
          absl::StrCat(direction.name, direction.name.empty() ? "" : "_", i == 0 ? "h" : "c"),
          state);
    }
  }
  if (!options.return_sequences()) return graph.Op("aten.select.int", {y, 1, -1}, state_shape);
  if (mask && direction.zero_padding) {
    y = graph.Op("aten.mul.Tensor", {y, graph.Unsqueeze(*mask, -1)}, y.shape);
  }
  y.mask = output_mask;
  return y;
}

}  // namespace

absl::StatusOr<GraphValue> Recurrent(const LayerCall& call, const std::string& cell,
                                     const v1::Layer::Recurrent& options) {
  GM_RETURN_IF_ERROR(CheckInitialState(call, StateCount(cell), options.units()));
  GM_ASSIGN_OR_RETURN(GraphValue y, Run(call, cell, options,
                                        {"", options.go_backwards(), false, call.initial_state()}));
  // The outputs come in the order of the steps taken, so the padding would come first.
  if (options.go_backwards()) padding::NeedEqualLengths(call.graph(), y.shape[1]);
  return y;
}

absl::StatusOr<GraphValue> Bidirectional(const LayerCall& call,
                                         const v1::Layer::Bidirectional& options) {
  GraphBuilder& graph = call.graph();
  const std::string cell = KindName(options);
  const v1::Layer::Recurrent& inner = options.has_lstm()  ? options.lstm()
                                      : options.has_gru() ? options.gru()
                                                          : options.simple_rnn();
  if (inner.go_backwards()) return BadInput("it runs both ways already; leave out go_backwards");
  GM_RETURN_IF_ERROR(CheckInitialState(call, 2 * StateCount(cell), inner.units()));
  const std::span<const GraphValue> state = call.initial_state();
  GM_ASSIGN_OR_RETURN(
      const GraphValue forward,
      Run(call, cell, inner, {"forward", false, true, state.first(state.size() / 2)}));
  GM_ASSIGN_OR_RETURN(
      GraphValue backward,
      Run(call, cell, inner, {"backward", true, true, state.last(state.size() / 2)}));
  if (inner.return_sequences()) backward = Reversed(graph, backward);

  const std::string& mode = options.merge_mode();
  GraphValue y = mode == "concat"
                     ? graph.Op("aten.cat.default", {std::vector{forward, backward}, -1},
                                WithLast(forward.shape, 2 * inner.units()))
                     : graph.Op(mode == "mul" ? "aten.mul.Tensor" : "aten.add.Tensor",
                                {forward, backward}, forward.shape);
  if (mode == "ave") y = graph.Op("aten.mul.Scalar", {y, 0.5}, y.shape);
  y.mask = forward.mask;
  return y;
}

}  // namespace gradmesh::layers
