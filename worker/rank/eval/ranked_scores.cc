#include "worker/rank/eval/ranked_scores.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "ATen/TensorOperators.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/stack.h"
#include "common/base/status.h"

namespace gradmesh::rank {
namespace {

constexpr int64_t kMostExactScores = 1 << 20;
constexpr double kMergedShare = 1 << 15;

}  // namespace

absl::Status RankedScores::Add(const RankContext& context, const MetricInputs& inputs) {
  const at::Tensor label = IsPositive(inputs.label);
  const auto flat = [&](const at::Tensor& x) {
    return x.to(at::kFloat).expand_as(label).flatten();
  };
  pending_.push_back(at::stack({flat(inputs.scores), flat(label), flat(inputs.weights)}));
  pending_scores_ += label.numel();
  return pending_scores_ < kMostExactScores ? absl::OkStatus() : TakePending(context);
}

absl::StatusOr<std::vector<double>> RankedScores::Finish(const RankContext& context) {
  GM_RETURN_IF_ERROR(TakePending(context));
  std::map<double, std::array<double, 2>> counts;
  for (const int label : {0, 1}) {
    GM_RETURN_IF_ERROR(MergeOverRanks(context.host_world(), by_label_[label]));
    for (const ScoreCount& entry : by_label_[label]) counts[entry.score][label] += entry.count;
  }
  std::vector<double> histograms;
  for (const int label : {0, 1}) {
    for (const auto& [score, both] : counts) histograms.push_back(both[label]);
  }
  return histograms;
}

void RankedScores::Merge(const ScoreCounts& more, ScoreCounts& entries) {
  ScoreCounts all(entries.size() + more.size());
  std::ranges::merge(entries, more, all.begin(), std::greater(), &ScoreCount::score,
                     &ScoreCount::score);
  const bool is_large = std::ssize(all) > 2 * kMostExactScores;
  entries.clear();
  double above = 0;
  for (const ScoreCount& entry : all) {
    ScoreCount* last = entries.empty() ? nullptr : &entries.back();
    if (last != nullptr && (last->score == entry.score ||
                            (is_large && (last->count + entry.count) * kMergedShare < above))) {
      last->count += entry.count;
      last->score += (entry.score - last->score) * entry.count / last->count;
    } else {
      entries.push_back(entry);
    }
    above += entry.count;
  }
}

absl::Status RankedScores::TakePending(const RankContext& context) {
  if (pending_.empty()) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const at::Tensor host, context.ToHost(at::cat(pending_, 1)));
  const float* scores = DataOf<float>(host);
  const float* labels = scores + pending_scores_;
  const float* weights = labels + pending_scores_;
  for (const int label : {0, 1}) {
    ScoreCounts more;
    for (int64_t i = 0; i < pending_scores_; ++i) {
      // A score that is NaN has no order. The loss reports it.
      if (labels[i] == label && weights[i] != 0 && !std::isnan(scores[i])) {
        more.push_back({scores[i], weights[i]});
      }
    }
    std::ranges::sort(more, std::greater(), &ScoreCount::score);
    Merge(more, by_label_[label]);
  }
  pending_.clear();
  pending_scores_ = 0;
  return absl::OkStatus();
}

// In each round, half of the ranks that still have scores hand them to the other half.
absl::Status RankedScores::MergeOverRanks(comm::Communicator& ranks, ScoreCounts& entries) {
  for (int distance = 1; distance < ranks.size(); distance *= 2) {
    std::vector<int64_t> sizes(ranks.size());
    sizes[ranks.rank()] = std::ssize(entries);
    GM_RETURN_IF_ERROR(
        ranks.AllReduce({}, sizes.data(), ranks.size(), comm::Type::kInt64, comm::Reduction::kSum));
    const auto bytes_of = [&](int rank) {
      return Range{0, sizes[rank] * int64_t{sizeof(ScoreCount)}};
    };
    const int place = ranks.rank() % (2 * distance);
    std::vector<Range> to(ranks.size());
    std::vector<Range> from(ranks.size());
    ScoreCounts received;
    if (place == distance) to[ranks.rank() - distance] = bytes_of(ranks.rank());
    if (const int sender = ranks.rank() + distance; place == 0 && sender < ranks.size()) {
      from[sender] = bytes_of(sender);
      received.resize(sizes[sender]);
    }
    GM_RETURN_IF_ERROR(ranks.AllToAll({}, entries.data(), to, received.data(), from));
    if (place == distance) entries.clear();
    Merge(received, entries);
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::rank
