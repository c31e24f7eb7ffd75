#ifndef GRADMESH_COMMON_COMPILER_IR_ANALYSIS_H_
#define GRADMESH_COMMON_COMPILER_IR_ANALYSIS_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "gradmesh/v1/program.pb.h"

// These functions answer questions about a Program's graph, for the frontend, the planner and the
// passes. They index without checking, so a Program from a file must have passed VerifyProgram.
// Values, nodes and variables are named by their indices. Returned pointers point into the graph.
namespace gradmesh {

// Returns the values among a node's arguments in order, including those inside lists.
std::vector<int> InputsOf(const v1::Node& node);

// Replaces each of those values by what `replace` returns for it.
void ReplaceInputs(v1::Node& node, absl::FunctionRef<int(int)> replace);

// Returns whether a node has the argument `transposed`, and that is set.
bool HasTransposedWeight(const v1::Node& node);

// Returns the layer or module that a node belongs to, worded for an error message.
std::string PlaceOf(const v1::Node& node);

// Returns, for each value, the node that produces it. A feature or a variable has null.
std::vector<const v1::Node*> ProducersOf(const v1::Graph& graph);

// Returns, for each value, the index of the variable that it stands for, or -1.
std::vector<int> VariableOfValues(const v1::Program& program);

// Lists the values that one run of the graph must compute. The mode matters because some nodes read
// different inputs in training and in evaluation.
struct RequestedValues {
  std::vector<int> values;
  bool in_training = true;
  // The caller has these values already, so the run needs none of the nodes that lead to them.
  std::vector<int> given;
};

// These return the values that a training step needs, those among them that give the divisors of
// its losses, and the values that an evaluation needs.
RequestedValues TrainingResults(const v1::Graph& graph);
RequestedValues DivisorResults(const v1::Graph& graph);
RequestedValues EvaluationResults(const v1::Graph& graph);

// Returns, for each node, whether one of the requested values depends on it.
std::vector<bool> NodesNeededFor(const v1::Graph& graph, const RequestedValues& wanted);

// Returns a node, such as a batch norm, that takes statistics over the batch in training, or null.
// Such a node needs all rows at the same time, though they may be on several ranks.
const v1::Node* FindBatchStatistics(const v1::Graph& graph);
// Returns a node that mixes the rows of a batch (see Node.mixes_rows), or null. The first form
// searches the nodes that training or evaluation runs.
const v1::Node* FindRowMixing(const v1::Graph& graph);
const v1::Node* FindRowMixing(const v1::Graph& graph, const RequestedValues& wanted);

// Returns the values that the backward pass reaches from the training losses.
std::set<int> FindDifferentiated(const v1::Graph& graph);

// Maps each feature to the values of the embedding tables that it indexes, directly or reshaped.
std::multimap<std::string, int> FindLookups(const v1::Graph& graph);

// Returns, for each variable, whether it is an embedding table: a float32 variable that is used,
// and that only lookups read. Its gradient can therefore stay sparse.
std::vector<bool> FindEmbeddingTables(const v1::Program& program);

// Returns whether a dimension's expression has the batch size in it.
bool DependsOnBatchSize(const v1::Dimension& dimension);

bool IsFloat(v1::DataType type);
bool CanHaveGradient(v1::DataType type);
int64_t ElementBytes(v1::DataType type);
int64_t BytesOf(const v1::Variable& variable);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_ANALYSIS_H_
