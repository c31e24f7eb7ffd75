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

namespace gradmesh {

// A value of the graph that is being built.
struct Term {
  int id = -1;
  Shape shape;
  v1::DataType type = v1::FLOAT32;
  bool sparse = false;
  bool has_rows = false;
  // Set if the value is a feature, as it comes from the data.
  std::string feature;
  // Set if the value is the sigmoid or softmax of the value `logits`.
  std::string squashed_by;
  int logits = -1;
  // If set, a BOOL value in the shape of this one without its last axis: false where it is padding.
  int mask = -1;

  int rank() const { return static_cast<int>(shape.size()); }
};

// Lets the arguments of a node be written as a braced list.
// NOLINTBEGIN(google-explicit-constructor)
struct Arg {
  Arg(std::nullopt_t /*none*/) {}
  Arg(const Term& term) { proto.set_value(term.id); }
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

// What is known of the padding of a graph that is being built; see padding.h.
struct PaddedAxes {
  // The lengths of the features whose padding must have no effect.
  std::set<std::string> symbols;
  // By the symbol of an axis, the value that marks its real positions.
  std::map<std::string, int> masks;
  // The first layer that cannot mask its padding. It is empty for an exported module.
  std::optional<std::string> needs_equal_lengths;
};

// Appends to a Program. The caller states the shape of each result; nothing infers it.
class GraphBuilder {
 public:
  GraphBuilder(v1::Program& program, const v1::DataSummary& data)
      : program_(program), data_(data) {}

  // Later nodes belong to this layer.
  void SetScope(std::string scope) { scope_ = std::move(scope); }
  const std::string& scope() const { return scope_; }

  bool HasFeature(const std::string& name) const { return data_.features().contains(name); }
  // The feature must exist.
  Term Feature(const std::string& name);
  const v1::FeatureSummary& SummaryOf(const std::string& feature) const;
  // With the rows first. Features whose rows have equal lengths share a symbol.
  Shape FeatureShape(const std::string& name) const;
  // The largest size that a dimension made of those symbols has in the training rows.
  int64_t SizeInTraining(const Dim& dim) const;

  // One that the Program already has is returned as it is.
  Term Variable(const v1::Variable& variable);
  // Adds a node of an ATen operator, whose arguments are in the order of its schema.
  Term Op(std::string_view op, const std::vector<Arg>& arguments, const Shape& shape,
          v1::DataType type = v1::FLOAT32);
  // Adds a node of one of our operators, whose arguments have the names that the registry gives
  // them. An argument that is left out is None.
  Term Call(std::string_view op, const std::vector<NamedArg>& arguments, const Shape& shape,
            v1::DataType type = v1::FLOAT32);
  Term Cast(const Term& term, v1::DataType type);
  Term Unsqueeze(const Term& term, int axis);
  // The size of one dimension, as a scalar.
  Term Size(const Term& term, int axis);
  // Gives the last node one more result.
  Term AddResult(const Shape& shape);
  // Adds a term to what training minimises.
  void AddObjective(const Term& losses, double weight);
  std::optional<Term> MaskOf(const Term& term) const {
    return term.mask < 0 ? std::nullopt : std::optional(At(term.mask));
  }

  Term At(int id) const;
  const v1::Program& program() const { return program_; }
  const v1::Graph& graph() const { return program_.graph(); }

  PaddedAxes& padding() { return padding_; }
  const PaddedAxes& padding() const { return padding_; }

  // Notes what is allowed, but probably not meant.
  void Warn(std::string warning) { warnings_.insert(std::move(warning)); }
  const std::set<std::string>& warnings() const { return warnings_; }

 private:
  v1::Value& AddValue(const Shape& shape, v1::DataType type);
  Term Last() const { return At(program_.graph().values_size() - 1); }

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
