#include "worker/rank/eval/evaluate.h"

#include <cmath>
#include <vector>

#include "common/base/status.h"
#include "worker/rank/eval/metric_accumulator.h"
#include "worker/rank/executor/batch_passes.h"
#include "worker/rank/feed/prefetcher.h"
#include "worker/rank/parameters/regularization.h"

namespace gradmesh::rank {

absl::StatusOr<v1::EvalRecord> EvaluateModel(ShardedModel& model, const RankContext& context,
                                             const BatchReader& reader, int64_t step,
                                             absl::FunctionRef<void(int64_t)> on_progress) {
  MetricAccumulator metrics(model.evaluation().graph(), context, /*training=*/false);
  const int64_t count = CeilDiv(reader.rows(), reader.batch_size());
  Prefetcher<std::vector<Batch>> batches({0, count}, /*depth=*/1, [&](int64_t number) {
    return reader.Read(0, number * reader.batch_size());
  });
  for (int64_t number = 0; number < count; ++number) {
    on_progress(number * reader.batch_size());
    GM_RETURN_IF_ERROR(
        EvaluateBatch(model, batches.Next(), [&](const Tape& tape) { return metrics.Add(tape); }));
  }
  GM_RETURN_IF_ERROR(metrics.Finish(RegularizationPenalty(context.device(), model.shards())));
  GM_ASSIGN_OR_RETURN(v1::EvalRecord record, metrics.Read());
  for (const v1::EvalRecord::Entry& entry : record.metrics()) {
    GM_RETURN_IF_ERROR(CheckFinite(entry.name(), entry.value(), "in the evaluation after", step));
  }
  record.set_step(step);
  return record;
}

absl::Status CheckFinite(std::string_view name, double value, std::string_view when, int64_t step) {
  if (std::isfinite(value)) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("the ", name, " is not finite ", when, " step ", step,
                                            "; lower the learning rate, or scale the inputs"));
}

}  // namespace gradmesh::rank
