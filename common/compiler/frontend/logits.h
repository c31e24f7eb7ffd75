#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_LOGITS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_LOGITS_H_

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

// These functions infer whether an output holds logits or probabilities, for a job that does not
// state `from_logits`.
namespace gradmesh {

// Returns whether a value holds raw scores and not probabilities: some weights reach it without
// passing through a sigmoid, a softmax or another operator that makes probabilities.
bool HoldsScores(const v1::Program& program, int value);

// Returns the loss's `from_logits` if the job states it. Otherwise returns whether the loss is a
// cross-entropy whose output holds scores.
bool TakesLogits(const v1::LossSpec& loss, const v1::Program& program, int output);

// Returns whether a cross-entropy of a trained Program took this output as logits.
bool WasTrainedAsLogits(const v1::Graph& graph, int output);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_LOGITS_H_
