#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_LOGITS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_LOGITS_H_

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Whether a value holds scores and not probabilities: some weights reach it without passing through
// a sigmoid, a softmax or another operator that makes probabilities.
bool HoldsScores(const v1::Program& program, int value);

// Whether a loss is a cross-entropy that takes its output as logits. Unless the job states
// `from_logits`, that is so if the output holds scores.
bool TakesLogits(const v1::LossSpec& loss, const v1::Program& program, int output);

// Whether a cross-entropy of a trained Program has taken this output as logits.
bool WasTrainedAsLogits(const v1::Graph& graph, int output);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_LOGITS_H_
