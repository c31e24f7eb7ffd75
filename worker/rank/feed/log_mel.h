// Computes log-mel frames as Whisper's feature extractor does.

#ifndef GRADMESH_WORKER_RANK_FEED_LOG_MEL_H_
#define GRADMESH_WORKER_RANK_FEED_LOG_MEL_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gradmesh/v1/media.pb.h"

namespace gradmesh::rank {

// The class is thread-safe, and computes on the host.
class LogMel {
 public:
  // The options must be complete, as a FeatureSummary has them.
  explicit LogMel(const v1::AudioSpec& options);

  // `samples` has the options' length, and `out` gets `length / hop` frames.
  void Compute(std::span<const float> samples, std::span<float> out) const;

 private:
  // A triangular filter has weights for the consecutive frequencies from `first` on.
  struct Filter {
    int64_t first = 0;
    std::vector<double> weights;
  };

  // Returns the windowed samples of the frames from 0 to `frames`.
  std::vector<double> WindowedFrames(std::span<const float> samples, int64_t frames) const;

  int64_t hop_;
  bool has_bins_first_;
  std::vector<double> window_;
  std::vector<Filter> filters_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_FEED_LOG_MEL_H_
