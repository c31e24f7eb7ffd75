#ifndef GRADMESH_WORKER_RANK_FEED_BATCH_READER_H_
#define GRADMESH_WORKER_RANK_FEED_BATCH_READER_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/data/column.h"
#include "worker/rank/feed/batch.h"
#include "worker/rank/site.h"

namespace gradmesh::rank {

// Reads this rank's share of any batch of one split. It keeps no position, and is thread-safe.
class BatchReader {
 public:
  static absl::StatusOr<BatchReader> Open(FileSystem& files, const v1::Task& task,
                                          data::Split split, const Site& site);

  int64_t rows() const { return rows_; }
  int64_t batch_size() const { return batch_size_; }

  // The micro-batches of the batch that starts at the position `first` of an epoch. Both count from
  // 0.
  std::vector<Batch> Read(int64_t epoch, int64_t first) const;

 private:
  struct Input {
    int value;
    at::ScalarType type;
    // The graph may take one value for each row as [B] or [B, 1], whatever the column says.
    int dimensions;
    bool is_looked_up;
    data::Column column;
  };

  explicit BatchReader(const Site& site) : site_(&site) {}

  Batch ShareOf(Range micro_batch) const;
  std::vector<int64_t> RowsAt(int64_t epoch, Range positions) const;
  Feed ReadFeed(const Input& input, std::span<const int64_t> rows,
                std::span<const int64_t> global_rows) const;

  const Site* site_;
  int64_t rows_ = 0;
  int64_t batch_size_ = 1;
  // Then even a large batch of an evaluation must stay whole.
  bool mixes_rows_ = false;
  std::optional<uint64_t> shuffle_key_;
  std::vector<Input> inputs_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_FEED_BATCH_READER_H_
