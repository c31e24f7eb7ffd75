#ifndef GRADMESH_WORKER_RANK_TRAIN_EARLY_STOPPING_H_
#define GRADMESH_WORKER_RANK_TRAIN_EARLY_STOPPING_H_

#include <algorithm>
#include <vector>

#include "gradmesh/v1/checkpoint.pb.h"
#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// Tracks a job's best evaluation, and decides when to stop early if the job asks for that. Every
// rank sees the same evaluations, bit for bit, so all reach the same decision without a message.
class EarlyStopping {
 public:
  // The best score and the count since then live in `state`, so that checkpoints carry them.
  EarlyStopping(const v1::TrainSpec& train, const Shards& shards, v1::TrainingState& state)
      : is_on_(train.has_early_stopping()),
        spec_(train.early_stopping()),
        shards_(shards),
        state_(state) {}

  // Returns the monitored metric, with the sign that makes higher better.
  double ScoreOf(const v1::EvalRecord& evaluation) const {
    const double value = std::ranges::find(evaluation.metrics(), is_on_ ? spec_.monitor() : "loss",
                                           &v1::EvalRecord::Entry::name)
                             ->value();
    return spec_.mode() == "max" ? value : -value;
  }

  void Observe(double score) {
    if (state_.has_best_score() && score - spec_.min_delta() <= state_.best_score()) {
      state_.set_evaluations_since_best(state_.evaluations_since_best() + 1);
      return;
    }
    state_.set_best_score(score);
    state_.set_evaluations_since_best(0);
    KeepWeights();
  }

  bool ShouldStop() const {
    return is_on_ && state_.evaluations_since_best() >= std::max<int64_t>(1, spec_.patience());
  }

  // Copies the current weights as the best ones, if the job has `restore_best`.
  void KeepWeights() {
    best_weights_.clear();
    if (!spec_.restore_best()) return;
    for (const auto& shard : shards_) best_weights_.push_back(shard->values().clone());
  }
  // Returns a tensor for each shard, or nothing if no weights are kept.
  const std::vector<at::Tensor>& best_weights() const { return best_weights_; }

  // Puts the best weights back into the shards. Returns whether that has changed them.
  bool RestoreBest() const {
    if (state_.evaluations_since_best() == 0 || best_weights_.empty()) return false;
    for (size_t i = 0; i < shards_.size(); ++i) shards_[i]->values().copy_(best_weights_[i]);
    return true;
  }

 private:
  const bool is_on_;
  const v1::EarlyStopping& spec_;
  const Shards& shards_;
  v1::TrainingState& state_;
  std::vector<at::Tensor> best_weights_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_EARLY_STOPPING_H_
