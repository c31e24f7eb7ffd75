#ifndef GRADMESH_COMMON_COMPILER_IR_ANALYSIS_H_
#define GRADMESH_COMMON_COMPILER_IR_ANALYSIS_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "gradmesh/v1/program.pb.h"

// Facts about a well-formed Program.
namespace gradmesh {

// The values among a node's arguments, in order, with those inside lists.
std::vector<int> InputsOf(const v1::Node& node);

// Returns whether a node has the argument `transposed`, and that is set.
bool HasTransposedWeight(const v1::Node& node);

// The layer or module that a node belongs to, as a message names it.
std::string PlaceOf(const v1::Node& node);

// For each value, the node whose result it is, or null. The pointers are into `graph`.
std::vector<const v1::Node*> MakersOf(const v1::Graph& graph);

// For each value, the position of the variable that it stands for, or -1.
std::vector<int> VariableOfValues(const v1::Program& program);

// What a pass over the graph is for.
struct Wanted {
  std::vector<int> values;
  bool in_training = true;
};

// The values that a training step needs; those among them that give the divisors of its losses; and
// those that an evaluation needs.
Wanted TrainingResults(const v1::Graph& graph);
Wanted DivisorResults(const v1::Graph& graph);
Wanted EvaluationResults(const v1::Graph& graph);

// For each node, whether a wanted value depends on it.
std::vector<bool> NodesNeededFor(const v1::Graph& graph, const Wanted& wanted);

// Of the nodes that a job runs: one that needs the rows of a batch at the same time, if need be on
// several ranks; and one that needs them on one rank. Null if there is none.
const v1::Node* FindBatchStatistics(const v1::Graph& graph);
const v1::Node* FindRowMixing(const v1::Graph& graph);
const v1::Node* FindRowMixing(const v1::Graph& graph, const Wanted& wanted);

// The values that the gradients of the training losses reach.
std::set<int> FindDifferentiated(const v1::Graph& graph);

// By feature, the values of the tables that it indexes, as it is or reshaped.
std::multimap<std::string, int> FindLookups(const v1::Graph& graph);

// For each variable, whether it is a table: one that is used, and only ever read by row ids.
std::vector<bool> FindTables(const v1::Program& program);

bool IsFloat(v1::DataType type);
int64_t ElementBytes(v1::DataType type);
int64_t BytesOf(const v1::Variable& variable);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_ANALYSIS_H_
