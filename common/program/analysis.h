#ifndef GRADMESH_COMMON_PROGRAM_ANALYSIS_H_
#define GRADMESH_COMMON_PROGRAM_ANALYSIS_H_

#include <cstdint>
#include <vector>

#include "gradmesh/v1/program.pb.h"

// Facts about a well-formed Program.
namespace gradmesh {

// The values among a node's arguments, in order, with those inside lists.
std::vector<int> InputsOf(const v1::Node& node);

// For each value, the position of the variable that it stands for, or -1.
std::vector<int> VariableOfValues(const v1::Program& program);

// The values that a training step needs; those among them that give the divisors of its losses; and
// those that an evaluation needs.
std::vector<int> TrainingResults(const v1::Graph& graph);
std::vector<int> DivisorResults(const v1::Graph& graph);
std::vector<int> EvaluationResults(const v1::Graph& graph);

// A node that needs all the rows of a batch at once, if there is one.
const v1::Node* FindBatchStatistics(const v1::Graph& graph);

// For each node, whether one of `results` depends on it.
std::vector<bool> NodesNeededFor(const v1::Graph& graph, const std::vector<int>& results);

// For each variable, whether it is a table: one that is used, and only ever read by row ids.
std::vector<bool> FindTables(const v1::Program& program);

int64_t ElementBytes(v1::DataType type);
int64_t BytesOf(const v1::Variable& variable);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_PROGRAM_ANALYSIS_H_
