#ifndef GRADMESH_COMMON_COMPILER_IR_GRAPH_BUILDER_H_
#define GRADMESH_COMMON_COMPILER_IR_GRAPH_BUILDER_H_

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/compiler/ir/shape.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/program.pb.h"

// GraphBuilder is how layers and losses add variables and nodes to a Program.
namespace gradmesh {

// A handle to a value of the graph that is being built, like a symbolic tensor in Keras. Only the
// handle knows `activation`, `logits` and `mask`, so GraphBuilder::At returns one without them.
struct GraphValue {
  // This is the value's index in Graph.values.
  int id = -1;
  Shape shape;
  v1::DataType type = v1::FLOAT32;
  bool sparse = false;
  bool has_rows = false;
  // Names the feature, if the value is one as it comes from the data.
  std::string feature;
  // If the value is the "sigmoid" or "softmax" of another, these hold that name and the other's id,
  // so that a cross-entropy can be computed from the logits.
  std::string activation;
  int logits = -1;
  // This is the id of the value's Keras mask, or -1. The mask is a BOOL in the shape of this value
  // without its last axis, and is false at the padding.
  int mask = -1;

  int rank() const { return static_cast<int>(shape.size()); }
};

// An Arg converts implicitly, so that a node's arguments can be written as a braced list.
// NOLINTBEGIN(google-explicit-constructor)
struct Arg {
  Arg(std::nullopt_t /*none*/) {}
  Arg(const GraphValue& tensor) { proto.set_value(tensor.id); }
  Arg(bool flag) { proto.set_flag(flag); }
  Arg(int integer) { proto.set_integer(integer); }
  Arg(int64_t integer) { proto.set_integer(integer); }
  Arg(double real) { proto.set_real(real); }
  Arg(const char* text) { proto.set_text(text); }
  Arg(const std::string& text) { proto.set_text(text); }
  Arg(v1::DataType type) { proto.set_type(type); }
  template <typename T>
  Arg(const std::optional<T>& maybe) {
    if (maybe) proto = Arg(*maybe).proto;
  }
  template <typename T>
  Arg(const std::vector<T>& items) {
    v1::Argument::List& list = *proto.mutable_list();
    for (const T& item : items) *list.add_items() = Arg(item).proto;
  }

  v1::Argument proto;
};
// NOLINTEND(google-explicit-constructor)

struct NamedArg {
  std::string_view name;
  Arg value;
};

// Tracks the padded axes of the graph that is being built. Only layers/padding.cc uses it.
struct PaddedAxes {
  // These symbols are the lengths of the features whose padding must have no effect.
  std::set<std::string> symbols;
  // Maps the symbol of an axis to the value that marks its real positions.
  std::map<std::string, int> masks;
  // Names the first layer that cannot mask its padding. The name is empty for an exported module.
  std::optional<std::string> needs_equal_lengths;
};

// Appends variables and nodes to a Program. The caller states the shape of each result, and nothing
// infers or checks it. An unknown operator or argument name is a bug, and ends the process.
//
// `program` and `data` must outlive the builder, which is not thread-safe.
class GraphBuilder {
 public:
  GraphBuilder(v1::Program& program, const v1::DataSummary& data)
      : program_(program), data_(data) {}

  // Names the layer that the nodes added from here on belong to.
  void SetScope(std::string scope) { scope_ = std::move(scope); }
  const std::string& scope() const { return scope_; }

  bool HasFeature(const std::string& name) const { return data_.features().contains(name); }
  // Returns the graph's input for a feature, and adds it on first use. The feature must exist.
  GraphValue Feature(const std::string& name);
  const v1::FeatureSummary& SummaryOf(const std::string& feature) const;
  // Returns a feature's shape with the batch dimension first. Features whose rows have equal
  // lengths share a symbol.
  Shape FeatureShape(const std::string& name) const;
  // Returns the largest size that a dimension made of those symbols has in the training rows.
  int64_t SizeInTraining(const Dim& dim) const;

  // Adds a variable. If the Program has one of that name already, returns that one unchanged.
  GraphValue Variable(const v1::Variable& variable);
  // Adds a node of an ATen operator, whose arguments are in the order of its schema.
  GraphValue Op(std::string_view op, const std::vector<Arg>& arguments, const Shape& shape,
                v1::DataType type = v1::FLOAT32);
  // Adds a node of one of our operators, whose arguments have the names that the registry gives
  // them. An argument that is left out is None.
  GraphValue Call(std::string_view op, const std::vector<NamedArg>& arguments, const Shape& shape,
                  v1::DataType type = v1::FLOAT32);
  GraphValue Cast(const GraphValue& tensor, v1::DataType type);
  GraphValue Unsqueeze(const GraphValue& tensor, int axis);
  // Returns the size of one dimension, as a scalar that is computed when the graph runs.
  GraphValue Size(const GraphValue& tensor, int axis);
  // Gives the last node one more float32 result.
  GraphValue AddResult(const Shape& shape);
  // Adds the mean of `losses`, times `weight`, to the training loss.
  void AddObjective(const GraphValue& losses, double weight);
  std::optional<GraphValue> MaskOf(const GraphValue& tensor) const {
    return tensor.mask < 0 ? std::nullopt : std::optional(At(tensor.mask));
  }

  GraphValue At(int id) const;
  const v1::Program& program() const { return program_; }
  const v1::Graph& graph() const { return program_.graph(); }

  PaddedAxes& padding() { return padding_; }
  const PaddedAxes& padding() const { return padding_; }

  // Records a warning for the user. Repeats of the same text are dropped.
  void Warn(std::string warning) { warnings_.insert(std::move(warning)); }
  const std::set<std::string>& warnings() const { return warnings_; }

 private:
  v1::Value& AddValue(const Shape& shape, v1::DataType type);
  GraphValue Last() const { return At(program_.graph().values_size() - 1); }

  v1::Program& program_;
  const v1::DataSummary& data_;
  std::string scope_;
  // This index of the values that stand for variables covers the first `indexed_values_` values.
  std::map<std::string, int> value_of_variable_;
  int indexed_values_ = 0;
  PaddedAxes padding_;
  std::set<std::string> warnings_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_GRAPH_BUILDER_H_
