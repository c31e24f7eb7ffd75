#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_APPLY_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_APPLY_H_

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

// What a job with `apply` makes of a trained Program.
namespace gradmesh {

// The output of a graph that has only one beside its mask; else empty.
std::string OnlyOutput(const v1::Graph& graph);
std::string OutputOf(const v1::LossSpec& loss, const v1::Graph& graph);

// The features that the model itself reads, as against those that only its losses do.
std::set<std::string> FeaturesOfOutputs(const v1::Graph& graph);

// Those that a prediction has, sorted. An output that is itself a loss is one only if all are.
std::vector<std::string> PredictedOutputs(const v1::JobSpec& spec, const v1::Graph& graph);

// The part of a job that can generate text.
struct Decoder {
  // Among the job's losses.
  int loss = 0;
  std::string output;
  // The text that it learns, and the features that are made from that.
  std::string text;
  std::vector<std::string> derived;
};
absl::StatusOr<Decoder> FindDecoder(const v1::JobSpec& spec, const v1::Graph& graph);

// Nothing in it trains. To predict, it has one objective for each of PredictedOutputs, so that it
// is planned and lowered as any other. A decoder's objective always has a prediction.
absl::StatusOr<v1::Program> ProgramToApply(const v1::JobSpec& spec, v1::Program trained);

// Those that must be read for a result of ProgramToApply, sorted.
std::vector<std::string> FeaturesToApply(const v1::JobSpec& spec, const v1::Graph& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_APPLY_H_
