#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_APPLY_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_APPLY_H_

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

// Turns a trained Program into one for inference or evaluation, as a job with `apply` asks. The
// functions that say which outputs and features a model has also serve training. Errors are
// INVALID_ARGUMENT.
namespace gradmesh {

// Returns the name of the graph's only output, not counting its mask. It is empty if there are
// more.
std::string OnlyOutput(const v1::Graph& graph);
// Returns the name of the output that a loss reads: the one that it states, or else OnlyOutput.
std::string OutputOf(const v1::LossSpec& loss, const v1::Graph& graph);

// Returns the features that the model itself reads, without those that only its losses read.
std::set<std::string> FeaturesOfOutputs(const v1::Graph& graph);

// Returns the names of the outputs that a prediction writes, sorted. Masks are left out. So are
// outputs that are themselves losses, unless there are no others.
std::vector<std::string> PredictedOutputs(const v1::JobSpec& spec, const v1::Graph& graph);

// Describes the part of a model that can generate text, one token at a time.
struct Decoder {
  // This is the index of the decoder's loss in JobSpec.losses.
  int loss = 0;
  std::string output;
  // These name the text feature that the decoder learns, and the features derived from that one.
  std::string text;
  std::vector<std::string> derived;
};
absl::StatusOr<Decoder> FindDecoder(const v1::JobSpec& spec, const v1::Graph& graph);

// Verifies a trained Program, and adapts it to the job's `apply`. No variable of the result is
// updated. For a prediction it has one objective for each of PredictedOutputs, so that it is
// planned and lowered like any other Program. A decoder's objective always has a prediction.
absl::StatusOr<v1::Program> ProgramToApply(const v1::JobSpec& spec, v1::Program trained);

// Returns the features that must be read to run a result of ProgramToApply, sorted.
std::vector<std::string> FeaturesToApply(const v1::JobSpec& spec, const v1::Graph& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_APPLY_H_
