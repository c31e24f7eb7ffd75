#ifndef GRADMESH_COMMON_COMPILER_REWRITES_GRAPH_EDITOR_H_
#define GRADMESH_COMMON_COMPILER_REWRITES_GRAPH_EDITOR_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/graph_builder.h"
#include "common/compiler/ir/shape.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Says for which run a graph is rewritten. The result serves no other run.
struct RewriteTarget {
  bool in_training = true;
  bool on_cpu = true;
};

// Returns an argument that reads a value of the graph.
Arg Reading(int value);

// Returns whether a node's result has the elements of its first input, in the same order.
bool IsReshape(const v1::Node& node);

// Returns a constant dimension argument counted from the front, or nothing if the node computes it.
std::optional<int> DimensionArgument(const v1::Argument& argument, int rank);

// Builds a graph's list of nodes anew, for one rewrite. The rewrite goes through `source` in order,
// and keeps each node or adds others in its place. Values keep their positions, and new ones are
// appended. The destructor drops the nodes that the run no longer needs.
class GraphEditor {
 public:
  // `program` must outlive the editor.
  GraphEditor(v1::Program& program, RewriteTarget target);
  GraphEditor(const GraphEditor&) = delete;
  GraphEditor& operator=(const GraphEditor&) = delete;
  ~GraphEditor();

  const RewriteTarget& target() const { return target_; }
  v1::Graph& graph() const { return graph_; }
  const v1::Value& value(int id) const { return graph_.values(id); }
  Shape shape(int id) const { return ShapeOf(value(id)); }

  // The next five describe the graph as it was before the rewrite.
  const google::protobuf::RepeatedPtrField<v1::Node>& source() const { return source_; }
  // Returns null for a feature or a variable.
  const v1::Node* ProducerOf(int value) const { return producers_[value]; }
  // Counts the arguments that read a value, and the times that the run's caller asks for it.
  int ReadersOf(int value) const { return readers_[value]; }
  // Returns whether a value is cheap and follows from the batch alone, as masks and labels do.
  bool IsFromData(int value) const { return is_from_data_[value]; }
  // Returns whether a node always runs, on whole tensors of this rank's own rows. That leaves out
  // the sides of branches, global nodes and tensor parallelism.
  bool IsOrdinary(const v1::Node& node) const;

  // Returns the dense features that the run reads. A batch may lack the others.
  const std::vector<int>& features() const { return features_; }
  // Returns one of them whose second dimension is `length`.
  std::optional<int> FeatureOfLength(const Dim& length) const;

  // Returns the value by which the run weighs an objective's losses, if there is one.
  std::optional<int> SampleWeightOf(const v1::Objective& objective) const;
  // Returns whether an objective's losses and sample weights may take another shape, in which
  // losses with a weight of zero are added or left out. ReplaceLosses makes that change.
  bool MayReplaceLosses(const v1::Objective& objective) const;
  void ReplaceLosses(v1::Objective& objective, int losses, int sample_weight) const;
  // Returns the objective whose losses are this value, if the run trains and nothing else reads
  // them. Their gradient is then known before the forward pass.
  std::optional<int> SoleObjectiveOf(int value) const;

  v1::Node& Keep(const v1::Node& node);
  // The nodes that are added from here on get the scope, the origin and the block of `node`.
  void PlaceBeside(const v1::Node& node);
  v1::Node& AddNode(std::string_view op, const std::vector<Arg>& arguments, int result);
  int AddValue(const Shape& shape, v1::DataType type);
  // The new value has the shape, the rows and the sharding of `like`.
  int AddValueLike(int like, v1::DataType type);
  // These two add a node with a new result, and return that result.
  int Add(std::string_view op, const std::vector<Arg>& arguments, const Shape& shape,
          v1::DataType type);
  int AddNumber(std::string_view op, const std::vector<Arg>& arguments);

 private:
  RequestedValues Wanted() const;
  void DropUnneededNodes();
  void Describe(const v1::Node& node);

  v1::Graph& graph_;
  const RewriteTarget target_;
  google::protobuf::RepeatedPtrField<v1::Node> source_;
  std::vector<const v1::Node*> producers_;
  std::vector<int> readers_;
  std::vector<int> features_;
  std::vector<bool> is_from_data_;
  // A gated value lies on a side of a branch, and may be absent.
  std::vector<bool> is_gated_;
  v1::Node place_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_REWRITES_GRAPH_EDITOR_H_
