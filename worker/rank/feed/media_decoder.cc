#include "worker/rank/feed/media_decoder.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/trace.h"
#include "common/job/media.h"
#include "worker/data/media/image_tensor.h"
#include "worker/data/media/sound.h"

namespace gradmesh::rank {

std::optional<MediaDecoder> MediaDecoder::For(const v1::Task& task, const std::string& feature,
                                              data::Split split) {
  const v1::FeatureSummary& summary = task.train().data().features().at(feature);
  if (!IsMedia(summary)) return std::nullopt;
  MediaDecoder decoder;
  decoder.threads_ = task.train().plan().threads();
  // The key has the feature's name, so that two features of one column are two views of it.
  if (split == data::kTrain && !task.spec().has_apply()) {
    decoder.augment_key_ = DeriveKey(DeriveKey(task.spec().seed(), "augment"), feature);
  }
  if (summary.audio().has_log_mel()) decoder.log_mel_.emplace(summary.audio());
  return decoder;
}

absl::Status MediaDecoder::Read(const data::Column& column, int64_t epoch,
                                std::span<const int64_t> rows, int64_t row_elements,
                                void* out) const {
  const Trace::Span span("data", "decode files");
  const std::span values(static_cast<float*>(out), rows.size() * row_elements);
  std::vector<absl::Status> results(rows.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < rows.size(); i = next++) {
      results[i] = ReadRow(column, epoch, rows[i], values.subspan(i * row_elements, row_elements));
    }
  };
  std::vector<std::future<void>> others;
  for (int64_t thread = 1; thread < std::min(threads_, std::ssize(rows)); ++thread) {
    others.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& other : others) other.get();
  for (const absl::Status& result : results) GM_RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

absl::Status MediaDecoder::ReadRow(const data::Column& column, int64_t epoch, int64_t row,
                                   std::span<float> out) const {
  const v1::FeatureSummary& summary = column.summary();
  GM_ASSIGN_OR_RETURN(const std::string file, column.ReadMediaFile(row));
  if (summary.has_image()) {
    std::optional<uint64_t> key;
    if (augment_key_) key = RandomBits(RandomBits(*augment_key_, epoch), row);
    return data::ReadImageTensor(file, summary.image(), key, out);
  }
  if (!log_mel_) return data::ReadSamples(file, summary.audio(), out);
  std::vector<float> samples(summary.audio().length());
  GM_RETURN_IF_ERROR(data::ReadSamples(file, summary.audio(), samples));
  log_mel_->Compute(samples, out);
  return absl::OkStatus();
}

}  // namespace gradmesh::rank
