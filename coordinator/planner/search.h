#ifndef GRADMESH_COORDINATOR_PLANNER_SEARCH_H_
#define GRADMESH_COORDINATOR_PLANNER_SEARCH_H_

#include <cstdint>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/planner/planner.h"
#include "coordinator/planner/strategy.h"

// Searches the strategies of one job for a plan that fits in memory.
//
// The work is bounded without a clock, so the result depends on the job alone. The search lowers
// the Program at most 12 times for each mesh, and a large Program is tried on fewer meshes.
namespace gradmesh::coordinator {

struct SearchInput {
  const PlanningInput& job;
  const v1::DataSummary& data;
  // A rank may use this many bytes.
  int64_t limit;
  // Once a stop is requested, both functions below return CANCELLED after the current candidate.
  std::stop_token stop;
};

// Tries the ways to save memory in the order of their cost in time, and returns the first plan that
// fits. If none fits, returns the plan that needs the least memory, with an estimate of rank 0
// only.
absl::StatusOr<CostedPlan> FindBestPlan(const SearchInput& input);

// Tells the user what would make the job fit. `smallest` is the result of FindBestPlan.
absl::StatusOr<std::string> AdviceToFit(const SearchInput& input, const CostedPlan& smallest);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PLANNER_SEARCH_H_
