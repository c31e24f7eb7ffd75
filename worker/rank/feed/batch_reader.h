#ifndef GRADMESH_WORKER_RANK_FEED_BATCH_READER_H_
#define GRADMESH_WORKER_RANK_FEED_BATCH_READER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/data/column.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/feed/batch.h"
#include "worker/rank/feed/media_decoder.h"
#include "worker/rank/rank_context.h"

namespace gradmesh::rank {

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfError(result.status());
  return *std::move(result);
}

// Groups rows by their lengths in these columns. The rows of a group keep their order.
std::map<std::vector<int64_t>, std::vector<int64_t>> GroupByLengths(
    std::span<const data::Column* const> columns, std::span<const int64_t> rows);

// The data loader: reads this rank's share of any batch of one split, and uploads it to the device.
// A BatchReader is thread-safe, and keeps no position, so a run can resume anywhere. If the data is
// damaged or cannot be fetched, Read throws a StatusError, which a Prefetcher passes on.
class BatchReader {
 public:
  static absl::StatusOr<BatchReader> Open(FileSystem& files, const v1::Task& task,
                                          data::Split split, const RankContext& context);

  int64_t rows() const { return rows_; }
  int64_t batch_size() const { return batch_size_; }

  // Returns the micro-batches of the batch that starts at the position `first` of an epoch. Both
  // count from 0. If the model cannot mask padding, each micro-batch holds only rows of the same
  // lengths.
  std::vector<Batch> Read(int64_t epoch, int64_t first) const;
  // Returns the micro-batches of a batch of these rows, in this order.
  std::vector<Batch> Read(std::span<const int64_t> rows) const;

  // Returns, by feature, the columns of those inputs that the data has.
  std::map<std::string, const data::Column*> columns() const;
  // Sets one feature of a batch to `ids`, a host tensor, whether or not the data has that feature.
  void Replace(const std::string& feature, const at::Tensor& ids, Batch& batch) const;

 private:
  struct Input {
    std::string feature;
    int value;
    at::ScalarType type;
    // The graph may take one value for each row as [B] or [B, 1], whatever the column says.
    int dimensions;
    bool is_looked_up;
    bool needs_real_positions;
    // The column may be absent, because an inference job prepares only the features that it needs.
    std::optional<data::Column> column;
    // The decoder is set if the column holds image or sound files.
    std::optional<MediaDecoder> decoder;
  };

  explicit BatchReader(const RankContext& context) : context_(&context) {}

  // Returns the rows at these positions of a batch.
  using RowFinder = absl::FunctionRef<std::vector<int64_t>(Range)>;

  // Returns the micro-batches of a batch of `count` rows, padded to its longest row.
  std::vector<Batch> ReadPadded(int64_t epoch, int64_t count, RowFinder rows_at) const;
  std::vector<Batch> ReadByLengths(int64_t epoch, std::vector<int64_t> rows) const;
  // Reads `rows` into `batch`, which belongs to a step of `count` rows, and sends them to the
  // device.
  void Stage(int64_t epoch, int64_t count, std::span<const int64_t> rows,
             std::span<const int64_t> padded_like, Batch& batch) const;
  // Sets the evaluation key of the micro-batches of a batch whose first row has this place.
  std::vector<Batch> Keyed(std::vector<Batch> batches, int64_t first) const;
  int64_t CountTokens(std::span<const int64_t> rows) const;
  Feed Upload(const Input& input, const at::Tensor& host) const;
  Batch ShareOf(const v1::Plan& plan, int rank, Range micro_batch) const;
  std::vector<int64_t> RowsAt(int64_t epoch, Range positions) const;
  Feed ReadFeed(const Input& input, int64_t epoch, std::span<const int64_t> rows,
                std::span<const int64_t> global_rows) const;

  const RankContext* context_;
  const v1::DataSummary* data_ = nullptr;
  int64_t rows_ = 0;
  int64_t batch_size_ = 1;
  bool is_ragged_ = false;
  // Only the training of a model with attention or a recurrent layer counts tokens.
  bool reads_sequences_ = false;
  bool needs_equal_lengths_ = false;
  int ranks_with_equal_lengths_ = 1;
  std::optional<uint64_t> shuffle_key_;
  uint64_t evaluation_key_ = 0;
  std::vector<Input> inputs_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_FEED_BATCH_READER_H_
