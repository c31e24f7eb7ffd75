#ifndef GRADMESH_WORKER_RANK_TRAINING_EARLY_STOPPING_H_
#define GRADMESH_WORKER_RANK_TRAINING_EARLY_STOPPING_H_

#include <algorithm>
#include <cmath>
#include <vector>

#include "gradmesh/v1/metrics.pb.h"
#include "worker/rank/variables/shard.h"

namespace gradmesh::rank {

// Every rank sees the same evaluations, bit for bit, so all come to one decision without a message.
class EarlyStopping {
 public:
  EarlyStopping(const v1::EarlyStopping& spec, const Shards& shards)
      : spec_(spec), shards_(shards) {}

  // Returns whether to stop.
  bool Observe(const v1::EvalRecord& evaluation) {
    const double value =
        std::ranges::find(evaluation.metrics(), spec_.monitor(), &v1::EvalRecord::Entry::name)
            ->value();
    const double score = spec_.mode() == "max" ? value : -value;
    if (score - spec_.min_delta() <= best_score_) return ++waited_ >= spec_.patience();
    best_score_ = score;
    waited_ = 0;
    best_weights_.clear();
    if (!spec_.restore_best()) return false;
    for (const auto& shard : shards_) best_weights_.push_back(shard->values().clone());
    return false;
  }

  // Returns whether the weights have changed.
  bool RestoreBest() const {
    if (waited_ == 0 || best_weights_.empty()) return false;
    for (size_t i = 0; i < shards_.size(); ++i) shards_[i]->values().copy_(best_weights_[i]);
    return true;
  }

 private:
  const v1::EarlyStopping& spec_;
  const Shards& shards_;
  double best_score_ = -INFINITY;
  int64_t waited_ = 0;
  std::vector<at::Tensor> best_weights_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAINING_EARLY_STOPPING_H_
