#ifndef GRADMESH_WORKER_RANK_FEED_BATCH_H_
#define GRADMESH_WORKER_RANK_FEED_BATCH_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "gradmesh/v1/data.pb.h"
#include "worker/rank/parameters/lookup_index.h"

namespace gradmesh::rank {

// The data for one input of the graph, on the device.
struct Feed {
  // `tensor` is undefined for a sparse feature.
  at::Tensor tensor;
  // This is set for a sparse feature, and for ids that are looked up in an embedding table.
  std::shared_ptr<const LookupIndex> lookup_index;
  // If the graph asks for it, this is a BOOL mask [rows, positions] that is false for padding.
  at::Tensor real_positions;
};

// One rank's share of one micro-batch.
struct Batch {
  // A rank with no rows runs a dummy batch, a copy of one real row, because not every operator
  // takes zero rows. That row must enter no loss, gradient, metric or set of touched embedding
  // rows.
  bool is_dummy() const { return share.size() == 0; }
  int64_t tensor_rows() const { return is_dummy() ? 1 : share.size(); }

  // `global_rows` counts the rows of the whole step, and `share` is this rank's range of them.
  int64_t global_rows = 0;
  Range share;
  // This counts the tokens of the whole step; see v1::StepRecord.
  int64_t global_tokens = 0;
  // A batch that is sorted by length has this on all ranks. It holds the position that each row of
  // `share` had before the sorting, which is its position in a global value.
  std::optional<std::vector<int64_t>> positions;
  // `group` is the range of the step's rows that the ranks along the `model` axis hold together.
  // `group_shares` has each one's range, relative to the start of `group`.
  Range group;
  std::vector<Range> group_shares;
  // Random draws in evaluation and inference use this key, which follows from the job's seed and
  // the place of the step's first row in the data.
  uint64_t evaluation_key = 0;
  // The key is the index of the graph's value.
  std::map<int, Feed> feeds;
  // The summary of the features serves error messages.
  const v1::DataSummary* data = nullptr;
  // This event marks the end of the feeds' upload; see Device::WaitFor.
  DeviceEvent staged;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_FEED_BATCH_H_
