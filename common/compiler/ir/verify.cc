#include "common/compiler/ir/verify.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/ir/variable_names.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

absl::Status VerifyVariable(const v1::Variable& variable) {
  double elements = 1;
  for (const int64_t size : variable.shape()) elements *= size < 1 ? INFINITY : size;
  if (elements > 1e15) {
    return BadInput("its shape ", FormatShape(variable.shape()), " must have 1 to 1e15 elements");
  }
  if (variable.type() == v1::DATA_TYPE_UNSPECIFIED || !v1::DataType_IsValid(variable.type())) {
    return BadInput("it has no known type");
  }
  const bool needs_floats =
      variable.trainable() || variable.has_fill() || variable.l1() != 0 || variable.l2() != 0;
  if (needs_floats && variable.type() != v1::FLOAT32) {
    return BadInput(
        "it is trainable, or has an initializer or a regularizer, so it must be FLOAT32");
  }
  if (!variable.contents().empty() &&
      (needs_floats || std::ssize(variable.contents()) != BytesOf(variable))) {
    return BadInput("it is a constant, so it must hold ", BytesOf(variable),
                    " bytes, and must not be trainable or have an initializer or a regularizer");
  }
  return absl::OkStatus();
}

absl::Status VerifyValues(const v1::Program& program) {
  std::map<std::string, const v1::Variable*> unused;
  std::set<std::string> names;
  for (const v1::Variable& variable : program.variables()) {
    GM_RETURN_IF_ERROR(Annotate("variable " + Quoted(variable.name()), VerifyVariable(variable)));
    unused[variable.name()] = &variable;
    for (const std::string& name : NamesOf(variable)) {
      if (!names.insert(name).second) return BadInput("two variables are named ", Quoted(name));
    }
  }
  for (const v1::Value& value : program.graph().values()) {
    if (value.has_row_dimension() &&
        (value.row_dimension() < 0 || value.row_dimension() >= value.shape_size())) {
      return BadInput("the batch dimension of a value is outside its shape");
    }
    if (value.has_group_rows() || value.has_split_dimension() || value.is_global()) {
      return BadInput(
          "a value sets has_group_rows, split_dimension or is_global, which a Program file must "
          "not");
    }
    if (!value.has_variable()) continue;
    const auto entry = unused.extract(value.variable());
    if (entry.empty() ||
        ShapeOf(value) != Shape(entry.mapped()->shape().begin(), entry.mapped()->shape().end())) {
      return BadInput("exactly one value, of the same shape, must stand for the variable ",
                      Quoted(value.variable()));
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyNodes(const v1::Graph& graph) {
  std::vector<bool> is_set;
  for (const v1::Value& value : graph.values()) {
    is_set.push_back(value.source_case() != v1::Value::SOURCE_NOT_SET);
  }
  const auto in_range = [&](int id) { return id >= 0 && id < graph.values_size(); };
  const auto is_ready = [&](int id) { return in_range(id) && is_set[id]; };
  for (int n = 0; n < graph.nodes_size(); ++n) {
    const v1::Node& node = graph.nodes(n);
    const auto refuse = [&](std::string_view why) {
      return BadInput("node ", n, " (", node.op(), ") ", why);
    };
    if (!std::ranges::all_of(InputsOf(node), is_ready)) {
      return refuse("reads a value that is no input, no variable and no result of an earlier node");
    }
    GM_RETURN_IF_ERROR(
        Annotate(absl::StrCat("node ", n, " (", node.op(), ")"), ops::CheckArguments(node)));
    if (ops::Has(node, v1::Trait::READS_ROWS) &&
        graph.values(ops::ArgumentOf(node, "table").value()).shape_size() != 2) {
      return refuse("needs an embedding table of two dimensions");
    }
    if (node.results().empty() || node.widens() || node.is_global() || node.has_body()) {
      return refuse("must have a result, and must not set widens, is_global or body");
    }
    if (ops::Is(node, {"gradmesh.sparse_matmul"})) {
      const v1::Value& input = graph.values(ops::ArgumentOf(node, "ids").value());
      if (!input.has_feature() || input.form() != v1::Value::SPARSE) {
        return refuse("needs a sparse input");
      }
    }
    for (const int id : node.results()) {
      if (!in_range(id) || is_set[id]) {
        return refuse("has a result that is outside the graph's values, or is already defined");
      }
      is_set[id] = true;
    }
  }
  for (const auto& [name, id] : graph.outputs()) {
    if (!is_ready(id)) return BadInput("nothing sets the output ", Quoted(name));
  }
  if (!std::ranges::all_of(graph.checks(), is_ready)) return BadInput("nothing sets a check");
  return absl::OkStatus();
}

absl::Status VerifyUpdates(const v1::Program& program) {
  const v1::Graph& graph = program.graph();
  const std::vector<int> variable_of = VariableOfValues(program);
  const auto in_range = [&](int id) { return id >= 0 && id < graph.values_size(); };
  for (const v1::Graph::Update& update : graph.updates()) {
    if (!in_range(update.variable()) || !in_range(update.result()) ||
        variable_of[update.variable()] < 0 ||
        program.variables(variable_of[update.variable()]).trainable() ||
        graph.values(update.result()).source_case() != v1::Value::SOURCE_NOT_SET ||
        ShapeOf(graph.values(update.variable())) != ShapeOf(graph.values(update.result()))) {
      return BadInput(
          "an update must assign a node's result to a variable that has the same shape and is not "
          "trainable");
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyOperators(const v1::Graph& graph) {
  std::set<std::string> refused;
  for (const v1::Node& node : graph.nodes()) {
    if (!ops::IsAllowed(node.op())) {
      refused.insert(absl::StrCat(node.op(), " (in ", Quoted(node.scope()), ")"));
    }
  }
  if (refused.empty()) return absl::OkStatus();
  return BadInput("these operators are not allowed: ", absl::StrJoin(refused, ", "));
}

absl::Status VerifyBackwardGraph(const v1::Node& node) {
  const auto count = [&](std::string_view list) {
    return ops::ArgumentOf(node, list).list().items_size();
  };
  const v1::Graph& graph = node.backward();
  const int inputs = count("results") + count("saved") + count("sizes");
  bool has_inputs_first = graph.values_size() >= inputs && node.results_size() == count("results");
  for (int id = 0; id < graph.values_size(); ++id) {
    has_inputs_first &= graph.values(id).has_feature() == (id < inputs);
    has_inputs_first &= !graph.values(id).has_variable();
  }
  if (!has_inputs_first) {
    return BadInput("it must start with one input for each result, saved tensor and size");
  }
  for (int position = 0; position < count("inputs"); ++position) {
    if (std::ssize(graph.outputs()) != count("inputs") ||
        !graph.outputs().contains(absl::StrCat(position))) {
      return BadInput("it must have one output for each of the node's inputs");
    }
  }
  for (const v1::Node& step : graph.nodes()) {
    // Our other operators read the batch or the variables, or have a graph of their own.
    const bool is_plain = ops::IsAten(step.op()) || ops::Is(step, {"gradmesh.linear"});
    if (!is_plain || !ops::IsAllowed(step.op()) || step.has_backward()) {
      return BadInput("it may not use ", Quoted(step.op()));
    }
  }
  return VerifyNodes(graph);
}

absl::Status VerifyBackwardGraphs(const v1::Graph& graph) {
  for (int n = 0; n < graph.nodes_size(); ++n) {
    const v1::Node& node = graph.nodes(n);
    if (node.has_backward() != ops::Is(node, {"gradmesh.custom_gradient"})) {
      return BadInput("node ", n, " (", node.op(),
                      ") must have a backward graph if it is a custom gradient, and only then");
    }
    if (!node.has_backward()) continue;
    GM_RETURN_IF_ERROR(
        Annotate(absl::StrCat("the backward graph of node ", n), VerifyBackwardGraph(node)));
  }
  return absl::OkStatus();
}

absl::Status VerifyObjectives(const v1::Graph& graph) {
  const auto exists = [&](int value) { return value >= 0 && value < graph.values_size(); };
  for (const v1::Objective& each : graph.objectives()) {
    const std::array values = {
        each.losses(),  each.sample_weight(), each.prediction(),   each.label(),
        each.counted(), each.mask(),          each.eval_counted(), each.eval_sample_weight(),
        each.logits()};
    if (!std::ranges::all_of(values, exists)) {
      return BadInput("an objective refers to a value that the graph does not have");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status VerifyProgram(const v1::Program& program) {
  if (program.version() < 1) return BadInput("this is not a Program: it has no version");
  GM_RETURN_IF_ERROR(CheckFormatVersion("Program", program.version(), kProgramVersion));
  constexpr int kMostNodes = 100'000;
  int64_t nodes = program.graph().nodes_size();
  for (const v1::Node& node : program.graph().nodes()) nodes += node.backward().nodes_size();
  if (nodes > kMostNodes) {
    return BadInput("it has ", Counted(nodes, "node"), ", and the limit is ",
                    FormatCount(kMostNodes));
  }
  constexpr int kMostValues = 1'000'000;
  if (program.graph().values_size() > kMostValues) {
    return BadInput("it has ", Counted(program.graph().values_size(), "value"),
                    ", and the limit is ", FormatCount(kMostValues));
  }
  GM_RETURN_IF_ERROR(VerifyValues(program));
  GM_RETURN_IF_ERROR(VerifyOperators(program.graph()));
  GM_RETURN_IF_ERROR(VerifyNodes(program.graph()));
  GM_RETURN_IF_ERROR(VerifyBackwardGraphs(program.graph()));
  GM_RETURN_IF_ERROR(VerifyUpdates(program));
  return VerifyObjectives(program.graph());
}

}  // namespace gradmesh
