#ifndef GRADMESH_WORKER_RANK_INFER_TEXT_GENERATOR_H_
#define GRADMESH_WORKER_RANK_INFER_TEXT_GENERATOR_H_

#include <cstdint>
#include <vector>

#include "common/compiler/frontend/apply.h"
#include "worker/rank/feed/batch_reader.h"
#include "worker/rank/infer/inference.h"

namespace gradmesh::rank {

// Decodes greedily. The model sees all tokens so far anew at each turn, which suits any decoder.
class TextGenerator {
 public:
  TextGenerator(const InferenceContext& inference, const BatchReader& reader, Decoder decoder,
                int64_t vocabulary_size);

  const Decoder& decoder() const { return decoder_; }

  // For each row of the batch's tensors, its ids, with the end token if that came. All ranks call
  // it together.
  absl::StatusOr<std::vector<std::vector<int64_t>>> Generate(Batch& batch) const;

 private:
  void Feed(const at::Tensor& tokens, int64_t count, Batch& batch) const;

  const InferenceContext& inference_;
  const BatchReader& reader_;
  const Decoder decoder_;
  const int64_t vocabulary_size_;
  int scores_ = 0;
  int64_t most_tokens_ = 0;
  // Of the decoder's input, if the model takes only one; else 0.
  int64_t fixed_length_ = 0;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_INFER_TEXT_GENERATOR_H_
