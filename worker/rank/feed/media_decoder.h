// Decodes the files of an `image` or `audio` feature for a batch.

#ifndef GRADMESH_WORKER_RANK_FEED_MEDIA_DECODER_H_
#define GRADMESH_WORKER_RANK_FEED_MEDIA_DECODER_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/data/column.h"
#include "worker/rank/feed/log_mel.h"

namespace gradmesh::rank {

// A row's values depend only on its file, the seed, the epoch and the row's number. They are
// therefore the same on any mesh, with any number of threads, and after a resume. The class is
// thread-safe.
class MediaDecoder {
 public:
  // Returns nothing for a feature of another kind.
  static std::optional<MediaDecoder> For(const v1::Task& task, const std::string& feature,
                                         data::Split split);

  // Acts as Column::ReadDense, on as many threads as the rank has.
  absl::Status Read(const data::Column& column, int64_t epoch, std::span<const int64_t> rows,
                    int64_t row_elements, void* out) const;

 private:
  absl::Status ReadRow(const data::Column& column, int64_t epoch, int64_t row,
                       std::span<float> out) const;

  int64_t threads_ = 1;
  // Only the rows that a job trains on are augmented.
  std::optional<uint64_t> augment_key_;
  std::optional<LogMel> log_mel_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_FEED_MEDIA_DECODER_H_
