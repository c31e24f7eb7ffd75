#ifndef GRADMESH_WORKER_RANK_EVAL_EVALUATE_H_
#define GRADMESH_WORKER_RANK_EVAL_EVALUATE_H_

#include <cstdint>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "gradmesh/v1/metrics.pb.h"
#include "worker/rank/executor/sharded_model.h"
#include "worker/rank/feed/batch_reader.h"

namespace gradmesh::rank {

// Computes the loss, with its penalties, and the metrics over all rows of `reader`. Training and
// inference both evaluate through this function, which all ranks must call together. `step` goes
// into the record, and `on_progress` is told how many rows are done before each batch. Returns
// OUT_OF_RANGE if a result is not finite.
absl::StatusOr<v1::EvalRecord> EvaluateModel(
    ShardedModel& model, const RankContext& context, const BatchReader& reader, int64_t step,
    absl::FunctionRef<void(int64_t)> on_progress = [](int64_t) {});

// Returns OUT_OF_RANGE unless `value` is finite. The message reads "the NAME is not finite WHEN
// step STEP".
absl::Status CheckFinite(std::string_view name, double value, std::string_view when, int64_t step);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EVAL_EVALUATE_H_
