#ifndef GRADMESH_COMMON_COMPILER_PASSES_PARTIAL_RESULTS_H_
#define GRADMESH_COMMON_COMPILER_PASSES_PARTIAL_RESULTS_H_

#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Says how a node's result for a whole batch follows from its results for the parts of that batch.
enum class PartialResults {
  // The node needs all rows at once.
  kNone,
  kSum,
  kMean,
  kMax,
  kMin,
  // The node adds the rows' elements to its first argument, as scatter_add does.
  kAddedToFirst,
};

// Recognizes the nodes that reduce the rows away, so that the rows need not be gathered.
PartialResults PartialResultsOf(const v1::Graph& graph, const v1::Node& node);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_PARTIAL_RESULTS_H_
