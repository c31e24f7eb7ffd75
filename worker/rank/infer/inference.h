#ifndef GRADMESH_WORKER_RANK_INFER_INFERENCE_H_
#define GRADMESH_WORKER_RANK_INFER_INFERENCE_H_

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/lease/rank_reporter.h"
#include "worker/rank/executor/sharded_model.h"

namespace gradmesh::rank {

// What the parts of an inference task share. It owns nothing.
struct InferenceContext {
  FileSystem& files;
  const v1::Task& task;
  const RankContext& context;
  ShardedModel& model;
  RankReporter& reporter;
};

// Runs the model over all rows, as the job's `apply` section says. All ranks must call this
// together. Rank 0 writes the predictions into the attempt's folder, or reports the evaluation.
absl::Status RunInference(const InferenceContext& inference);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_INFER_INFERENCE_H_
