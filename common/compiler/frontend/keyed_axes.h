#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_KEYED_AXES_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_KEYED_AXES_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

// Finds the axes of variables that are indexed by a feature's ids: the rows of embedding tables,
// and the classes of classification heads. When a job starts from weights with another vocabulary,
// these are the axes that must be reordered or resized. The graph must have passed VerifyProgram.
namespace gradmesh {

// A Head is a value that a cross-entropy compares with the classes of the feature `label`.
struct Head {
  std::string label;
  int scores = -1;
  // This axis of the scores holds the classes. It is counted from the end.
  int axis = -1;
  int64_t classes = 0;
  // In a binary head, one score stands for two classes.
  bool is_binary = false;
};

// Returns the heads of the job's losses, and of those that an exported module computes itself. A
// head of the output "logits" comes first.
std::vector<Head> FindHeads(const v1::JobSpec& spec, const v1::Graph& graph);

// Describes an axis of a variable that has one position for each id of a feature.
struct KeyedAxis {
  enum Role { kTable, kHead, kBinaryHead };

  // The name is empty for a position embedding, whose ids no feature holds.
  std::string feature;
  Role role = kTable;
};

// Maps a variable's name, and then the index of an axis, to what indexes that axis.
using KeyedAxes = std::map<std::string, std::map<int, KeyedAxis>>;
KeyedAxes FindKeyedAxes(const v1::JobSpec& spec, const v1::Graph& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_KEYED_AXES_H_
