#include "worker/rank/parameters/embedding_table.h"

#include <algorithm>
#include <functional>

#include "ATen/ops/cat.h"
#include "common/base/status.h"
#include "common/base/trace.h"
#include "worker/kernels/id_index.h"

namespace gradmesh::rank {
namespace {

constexpr int64_t kIdBytes = sizeof(int64_t);
constexpr int64_t kFloatBytes = sizeof(float);

// Sends the range to[r] of `ids` to rank r. Returns where in `received` each rank's ids are. Ids
// travel in host memory, so the hosts need not wait for their GPUs.
absl::StatusOr<std::vector<Range>> ExchangeIds(comm::Communicator& group,
                                               const std::vector<int64_t>& ids,
                                               const std::vector<Range>& to,
                                               std::vector<int64_t>& received) {
  std::vector<int64_t> sent_counts(group.size());
  std::vector<int64_t> counts(group.size());
  std::ranges::transform(to, sent_counts.begin(), &Range::size);
  const std::vector<Range> one_each = Consecutive(std::vector<int64_t>(group.size(), kIdBytes));
  GM_RETURN_IF_ERROR(group.AllToAll({}, sent_counts.data(), one_each, counts.data(), one_each));
  std::vector<Range> from = Consecutive(counts);
  received.resize(from.back().end);
  GM_RETURN_IF_ERROR(group.AllToAll({}, ids.data(), Scaled(to, kIdBytes), received.data(),
                                    Scaled(from, kIdBytes)));
  return from;
}

}  // namespace

absl::StatusOr<EmbeddingTable::Lookup> EmbeddingTable::Read(
    std::shared_ptr<const LookupIndex> index) {
  const Device& device = context().device();
  Lookup lookup = {std::move(index)};
  if (shard_group().size() == 1) {
    CatchUp(lookup.index->distinct);
    lookup.result = lookup.index->from_table.Of(device, values());
    return lookup;
  }
  GM_RETURN_IF_ERROR(Route(lookup));
  CatchUp(lookup.served_rows);
  const at::Tensor served = RowSums{device.Upload(lookup.served_rows)}.Of(device, values());
  const at::Tensor distinct =
      device.Empty({std::ssize(lookup.index->distinct), variable().shape(1)});
  const at::Tensor buffer = lookup.fetched->BufferFor(distinct);
  GM_RETURN_IF_ERROR(shard_group().AllToAll(
      device.stream(), served.data_ptr(), Scaled(lookup.served, box().shape[1] * kFloatBytes),
      buffer.data_ptr(), Scaled(lookup.fetched->ranges(), kFloatBytes)));
  lookup.fetched->Unpack(buffer, distinct);
  lookup.result = lookup.index->from_distinct.Of(device, distinct);
  return lookup;
}

absl::Status EmbeddingTable::AddGradient(Lookup lookup, const at::Tensor& gradient,
                                         int64_t frozen_row) {
  const Trace::Span span("table", "sum the gradients of rows", variable().name());
  const Device& device = context().device();
  const std::vector<int64_t>& ids = lookup.index->distinct;
  at::Tensor distinct = lookup.index->to_distinct.Of(device, gradient.contiguous());
  if (const auto frozen = std::ranges::equal_range(ids, frozen_row); !frozen.empty()) {
    distinct[frozen.begin() - ids.begin()].zero_();
  }
  if (!lookup.fetched) {
    gradients_.push_back({ids, std::move(distinct)});
    return absl::OkStatus();
  }
  const at::Tensor packed = lookup.fetched->Pack(distinct);
  const at::Tensor received = device.Empty({std::ssize(lookup.served_rows), box().shape[1]});
  gradients_.push_back({std::move(lookup.served_rows), received});
  return shard_group().AllToAll(device.stream(), packed.data_ptr(),
                                Scaled(lookup.fetched->ranges(), kFloatBytes), received.data_ptr(),
                                Scaled(lookup.served, box().shape[1] * kFloatBytes));
}

absl::StatusOr<Gradient> EmbeddingTable::TakeGradient() {
  const Device& device = context().device();
  SparseGradient all;
  std::vector<at::Tensor> values;
  for (SparseGradient& part : std::exchange(gradients_, {})) {
    all.rows.insert(all.rows.end(), part.rows.begin(), part.rows.end());
    values.push_back(std::move(part.values));
  }
  if (values.empty()) values.push_back(device.Empty({0, box().shape[1]}));
  all.values = values.size() == 1 ? values[0] : at::cat(values);
  all = SumRepeatedRows(std::move(all));
  if (shard_group().size() < context().world().size()) {
    GM_ASSIGN_OR_RETURN(SparseGradient of_replicas, GatherFromReplicas(all));
    all = SumRepeatedRows(std::move(of_replicas));
  }
  return Gradient{all.values, device.Upload(std::move(all.rows))};
}

void EmbeddingTable::CatchUp(std::span<const int64_t> rows) {
  if (!deferred_) return;
  const Trace::Span span("table", "catch up", variable().name());
  deferred_->CatchUp(rows);
}

absl::Status EmbeddingTable::Route(Lookup& lookup) const {
  const std::vector<int64_t>& ids = lookup.index->distinct;
  const auto position = [&](int64_t id) { return std::ranges::lower_bound(ids, id) - ids.begin(); };
  std::vector<Range> wanted;
  std::vector<Box> fetched;
  for (const Box& held : shard_boxes()) {
    const Range range = {position(held.offset[0]), position(held.offset[0] + held.shape[0])};
    wanted.push_back(range);
    fetched.push_back({{range.begin, held.offset[1]}, {range.size(), held.shape[1]}});
  }
  lookup.fetched.emplace(std::vector{std::ssize(ids), variable().shape(1)}, std::move(fetched));
  GM_ASSIGN_OR_RETURN(lookup.served, ExchangeIds(context().host_group(SplitAxes(layout())), ids,
                                                 wanted, lookup.served_rows));
  for (int64_t& row : lookup.served_rows) row -= box().offset[0];
  return absl::OkStatus();
}

absl::StatusOr<EmbeddingTable::SparseGradient> EmbeddingTable::GatherFromReplicas(
    const SparseGradient& part) const {
  const AxisSet replicas = ReplicaAxes(layout());
  const std::vector<Range> to(context().group(replicas).size(), {0, std::ssize(part.rows)});
  SparseGradient all;
  GM_ASSIGN_OR_RETURN(const std::vector<Range> from,
                      ExchangeIds(context().host_group(replicas), part.rows, to, all.rows));
  all.values = context().device().Empty({std::ssize(all.rows), box().shape[1]});
  GM_RETURN_IF_ERROR(context().group(replicas).AllGather(
      context().device().stream(), part.values.data_ptr(), all.values.data_ptr(),
      Scaled(from, box().shape[1] * kFloatBytes)));
  return all;
}

EmbeddingTable::SparseGradient EmbeddingTable::SumRepeatedRows(SparseGradient part) const {
  if (std::ranges::adjacent_find(part.rows, std::greater_equal<>()) == part.rows.end()) return part;
  const Device& device = context().device();
  kernels::IdIndex index = kernels::IdIndex::Of(part.rows);
  const RowSums sums = {device.Upload(std::move(index.positions)),
                        device.Upload(std::move(index.offsets))};
  return {std::move(index.distinct), sums.Of(device, part.values)};
}

}  // namespace gradmesh::rank
