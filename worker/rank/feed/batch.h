#ifndef GRADMESH_WORKER_RANK_FEED_BATCH_H_
#define GRADMESH_WORKER_RANK_FEED_BATCH_H_

#include <cstdint>
#include <map>
#include <memory>

#include "gradmesh/v1/data.pb.h"
#include "worker/rank/parameters/row_use.h"

namespace gradmesh::rank {

// The value of one input of the graph.
struct Feed {
  // Not defined for a sparse feature.
  at::Tensor tensor;
  // For a sparse feature, and for ids that are looked up.
  std::shared_ptr<const RowUse> row_use;
  // A BOOL [rows, positions] that is false for padding, if the graph asks for it.
  at::Tensor real_positions;
};

// One rank's share of one micro-batch.
struct Batch {
  // An empty share is given a copy of a real row, because not every operator takes zero rows. That
  // row must enter no loss, gradient, metric or set of touched rows.
  bool is_filler() const { return share.size() == 0; }
  int64_t tensor_rows() const { return is_filler() ? 1 : share.size(); }

  // Of the whole step, which the ranges below are positions in.
  int64_t global_rows = 0;
  Range share;
  // The shares of the ranks along the `model` axis: together, and each within that.
  Range group;
  std::vector<Range> group_shares;
  // By the position of the graph's value.
  std::map<int, Feed> feeds;
  // Describes the features, for error messages.
  const v1::DataSummary* data = nullptr;
  // Where the feeds have arrived on the device.
  DeviceEvent staged;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_FEED_BATCH_H_
