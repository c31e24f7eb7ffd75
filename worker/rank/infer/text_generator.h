#ifndef GRADMESH_WORKER_RANK_INFER_TEXT_GENERATOR_H_
#define GRADMESH_WORKER_RANK_INFER_TEXT_GENERATOR_H_

#include <cstdint>
#include <vector>

#include "common/compiler/frontend/apply.h"
#include "worker/rank/feed/batch_reader.h"
#include "worker/rank/infer/inference.h"

namespace gradmesh::rank {

// Generates text by greedy decoding. There is no KV cache: the model runs on all tokens so far for
// each new one, which works with any decoder.
class TextGenerator {
 public:
  TextGenerator(const InferenceContext& inference, const BatchReader& reader, Decoder decoder,
                int64_t vocabulary_size);

  const Decoder& decoder() const { return decoder_; }

  // Returns the generated ids for each row of the batch's tensors, with the end token if the model
  // produced one. All ranks must call this together. It overwrites the batch's decoder inputs.
  absl::StatusOr<std::vector<std::vector<int64_t>>> Generate(Batch& batch) const;

 private:
  void Feed(const at::Tensor& tokens, int64_t count, Batch& batch) const;

  const InferenceContext& inference_;
  const BatchReader& reader_;
  const Decoder decoder_;
  const int64_t vocabulary_size_;
  int scores_ = 0;
  int64_t most_tokens_ = 0;
  // This is the length of the decoder's input if the model takes only one length, and else 0.
  int64_t fixed_length_ = 0;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_INFER_TEXT_GENERATOR_H_
