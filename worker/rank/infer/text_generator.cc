#include "worker/rank/infer/text_generator.h"

#include "ATen/ops/zeros.h"
#include "common/base/status.h"

namespace gradmesh::rank {

TextGenerator::TextGenerator(const InferenceContext& inference, const BatchReader& reader,
                             Decoder decoder, int64_t vocabulary_size)
    : inference_(inference),
      reader_(reader),
      decoder_(std::move(decoder)),
      vocabulary_size_(vocabulary_size) {
  const v1::JobSpec& spec = inference.task.spec();
  const v1::Graph& graph = inference.model.graph();
  const int objective = spec.apply().task() == "predict"
                            ? 0
                            : graph.objectives_size() - spec.losses_size() + decoder_.loss;
  scores_ = graph.objectives(objective).prediction();
  const v1::Dimension& length = graph.values(scores_).shape(1);
  fixed_length_ = length.symbol().empty() ? length.size() : 0;
  most_tokens_ = spec.apply().has_max_tokens() ? spec.apply().max_tokens() : length.size();
  if (fixed_length_ > 0) most_tokens_ = std::min(most_tokens_, fixed_length_);
}

absl::StatusOr<std::vector<std::vector<int64_t>>> TextGenerator::Generate(Batch& batch) const {
  const int64_t rows = batch.tensor_rows();
  std::vector<std::vector<int64_t>> texts(rows);
  const auto has_ended = [](const std::vector<int64_t>& text) {
    return !text.empty() && text.back() == data::kEndId;
  };
  const at::Tensor tokens = at::zeros({rows, std::max(most_tokens_, fixed_length_) + 1}, at::kLong);
  tokens.select(1, 0).fill_(data::kStartId);
  for (int64_t count = 1, unfinished = 1; count <= most_tokens_ && unfinished > 0; ++count) {
    Feed(tokens, count, batch);
    GM_ASSIGN_OR_RETURN(const Tape tape, inference_.model.Evaluate(batch));
    GM_ASSIGN_OR_RETURN(
        const at::Tensor on_host,
        inference_.context.ToHost(tape.At(scores_).select(1, count - 1).contiguous()));
    const at::Tensor scores = on_host.narrow(1, 0, vocabulary_size_).clone();
    for (const int64_t never : {data::kPaddingId, data::kStartId}) {
      scores.select(1, never).fill_(-INFINITY);
    }
    const at::Tensor best = scores.argmax(1);
    tokens.select(1, count).copy_(best);
    unfinished = 0;
    for (int64_t row = 0; row < rows; ++row) {
      if (!has_ended(texts[row])) texts[row].push_back(DataOf<int64_t>(best)[row]);
      unfinished += has_ended(texts[row]) || batch.is_dummy() ? 0 : 1;
    }
    GM_RETURN_IF_ERROR(inference_.context.host_world().AllReduce(
        {}, &unfinished, 1, comm::Type::kInt64, comm::Reduction::kSum));
  }
  return texts;
}

void TextGenerator::Feed(const at::Tensor& tokens, int64_t count, Batch& batch) const {
  const at::Tensor input = tokens.narrow(1, 0, std::max(count, fixed_length_));
  // Only a loss reads the target text, and it needs nothing but the same length.
  reader_.Replace(decoder_.text, input, batch);
  for (const std::string& name : decoder_.derived) {
    const bool is_mask = inference_.task.spec().data().features().at(name).has_mask();
    reader_.Replace(name, is_mask ? input.ne(data::kPaddingId) : input, batch);
  }
}

}  // namespace gradmesh::rank
