#ifndef GRADMESH_COMMON_COMPILER_IR_KEYED_AXES_H_
#define GRADMESH_COMMON_COMPILER_IR_KEYED_AXES_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

// Finds where the ids of a feature select positions in a well-formed graph.
namespace gradmesh {

// The scores that a cross-entropy compares with the classes of a feature.
struct Head {
  std::string label;
  int scores = -1;
  // The axis of the classes, counted from the end.
  int axis = -1;
  int64_t classes = 0;
  // One score stands for two classes.
  bool is_binary = false;
};

// Returns the heads of the job's losses, and of those that an exported module computes itself. A
// head of the output "logits" comes first.
std::vector<Head> FindHeads(const v1::JobSpec& spec, const v1::Graph& graph);

// An axis of a variable that has a position for each id of a feature.
struct KeyedAxis {
  enum Role { kTable, kHead, kBinaryHead };

  // Empty for a table of positions, whose ids no feature holds.
  std::string feature;
  Role role = kTable;
};

// By the variable's name, and then by the axis.
using KeyedAxes = std::map<std::string, std::map<int, KeyedAxis>>;
KeyedAxes FindKeyedAxes(const v1::JobSpec& spec, const v1::Graph& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_KEYED_AXES_H_
