#ifndef GRADMESH_WORKER_RANK_INFER_PREDICTION_FORMATTER_H_
#define GRADMESH_WORKER_RANK_INFER_PREDICTION_FORMATTER_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/checkpoint/trained_model.h"

namespace gradmesh::rank {

// Writes one row of one model output as JSON, in the terms of its label: class names with
// probabilities, numbers in their original scale, or text.
class PredictionFormatter {
 public:
  // `loss` is null for an output that has none. `top` limits the classes that are listed, and 0
  // lists all. `model` must outlive this object.
  PredictionFormatter(const checkpoint::Encoding& model, const v1::LossSpec* loss, int64_t top);

  // Appends `values`, of this shape, as nested lists. A last axis of size 1 gives no list, unless
  // it may have another size in another row. `first` is the position of these values among those of
  // their row.
  void Append(std::span<const double> values, std::span<const int64_t> shape, bool last_axis_varies,
              std::string& json, int64_t first = 0) const;
  // Appends the text that these token ids stand for. The label must be a text feature.
  void AppendText(std::span<const int64_t> ids, std::string& json) const;

 private:
  enum class Kind { kNumbers, kProbabilities, kOneOfTwo, kClasses };

  void AppendLastAxis(std::span<const double> values, bool is_list, int64_t first,
                      std::string& json) const;
  void AppendClasses(std::vector<float> probabilities, std::string& json) const;
  std::string NameOf(int64_t id) const;

  Kind kind_ = Kind::kNumbers;
  bool has_logits_ = false;
  const int64_t top_;
  v1::Feature label_;
  v1::FeatureSummary summary_;
  std::span<const std::string> words_;
};

std::string JsonString(std::string_view text);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_INFER_PREDICTION_FORMATTER_H_
