#include "worker/rank/feed/batch_reader.h"

#include <algorithm>
#include <numeric>

#include "common/base/status.h"
#include "common/job/resolve.h"
#include "common/mesh/layout.h"
#include "common/program/analysis.h"
#include "common/program/operators.h"
#include "worker/data/permutation.h"

namespace gradmesh::rank {
namespace {

bool IsLookedUp(const v1::Graph& graph, int value) {
  return std::ranges::any_of(graph.nodes(), [&](const v1::Node& node) {
    return node.op() == ops::kLookup && node.arguments(1).value() == value;
  });
}

}  // namespace

absl::StatusOr<BatchReader> BatchReader::Open(FileSystem& files, const v1::Task& task,
                                              data::Split split, const Site& site) {
  const v1::JobSpec& spec = task.spec();
  const v1::DataSummary& summary = task.train().data();
  const v1::Graph& graph = task.train().program().graph();
  const bool training = split == data::kTrain;

  BatchReader reader(site);
  reader.mixes_rows_ = FindRowMixing(graph) != nullptr;
  reader.rows_ = training ? summary.train_rows() : summary.eval_rows();
  reader.batch_size_ = training ? spec.train().batch_size() : spec.eval().batch_size();
  if (training && spec.data().shuffle()) reader.shuffle_key_ = DeriveKey(spec.seed(), "shuffle");
  const std::vector<std::string> names = FeatureNames(spec.data());
  for (int id = 0; id < graph.values_size(); ++id) {
    const v1::Value& value = graph.values(id);
    if (!value.has_feature()) continue;
    const auto number = static_cast<int>(std::ranges::find(names, value.feature()) - names.begin());
    GM_ASSIGN_OR_RETURN(data::Column column,
                        data::Column::Open({files, summary.directory(), number}, split,
                                           reader.rows_, summary.features().at(value.feature())));
    reader.inputs_.push_back({id, ToScalarType(value.type()), value.shape_size(),
                              IsLookedUp(graph, id), std::move(column)});
  }
  return reader;
}

std::vector<Batch> BatchReader::Read(int64_t epoch, int64_t first) const {
  const int64_t count = std::min(batch_size_, rows_ - first);
  // Padding follows from the whole batch, so that it is the same on any mesh.
  const bool is_ragged =
      std::ranges::any_of(inputs_, [](const Input& input) { return input.column.is_ragged(); });
  const std::vector<int64_t> global_rows = RowsAt(epoch, {first, first + (is_ragged ? count : 0)});

  std::vector<Batch> batches(mixes_rows_ ? 1 : MicroBatchCount(site_->plan(), count));
  for (int64_t i = 0; i < std::ssize(batches); ++i) {
    Batch& batch = batches[i] = ShareOf(EvenShare(count, std::ssize(batches), i));
    batch.global_rows = count;
    const int64_t own_first = first + (batch.is_filler() ? 0 : batch.share.begin);
    const std::vector<int64_t> rows = RowsAt(epoch, {own_first, own_first + batch.tensor_rows()});
    batch.staged = site_->device().Stage([&] {
      for (const Input& input : inputs_) {
        batch.feeds[input.value] = ReadFeed(input, rows, global_rows);
      }
    });
  }
  return batches;
}

Batch BatchReader::ShareOf(Range micro_batch) const {
  const auto share_of = [&](int rank) {
    const Range share = BatchShare(site_->plan(), micro_batch.size(), rank);
    return Range{micro_batch.begin + share.begin, micro_batch.begin + share.end};
  };
  const int size = site_->mesh().model();
  const int first = site_->rank() / size * size;
  Batch batch = {.share = share_of(site_->rank()),
                 .group = {share_of(first).begin, share_of(first + size - 1).end}};
  for (int rank = first; rank < first + size; ++rank) {
    const Range share = share_of(rank);
    batch.group_shares.push_back({share.begin - batch.group.begin, share.end - batch.group.begin});
  }
  return batch;
}

std::vector<int64_t> BatchReader::RowsAt(int64_t epoch, Range positions) const {
  std::vector<int64_t> rows(positions.size());
  std::iota(rows.begin(), rows.end(), positions.begin);
  if (shuffle_key_) data::Permutation(rows_, RandomBits(*shuffle_key_, epoch)).Apply(rows);
  return rows;
}

Feed BatchReader::ReadFeed(const Input& input, std::span<const int64_t> rows,
                           std::span<const int64_t> global_rows) const {
  const Device& device = site_->device();
  const v1::FeatureSummary::Form form = input.column.summary().form();
  if (form == v1::FeatureSummary::SPARSE) {
    return {.row_use =
                std::make_shared<RowUse>(RowUse::Product(device, input.column.ReadSparse(rows)))};
  }
  std::vector<int64_t> shape = input.column.RowShape(global_rows);
  const int64_t row_elements = Product(shape);
  shape.insert(shape.begin(), std::ssize(rows));
  shape.resize(input.dimensions, 1);
  const at::Tensor host =
      device.HostBuffer(shape, form == v1::FeatureSummary::IDS ? at::kLong : at::kFloat);
  input.column.ReadDense(rows, row_elements, host.data_ptr());

  Feed feed = {device.Upload(host.to(input.type))};
  if (input.is_looked_up && form == v1::FeatureSummary::IDS) {
    feed.row_use = std::make_shared<RowUse>(
        RowUse::Lookup(device, {DataOf<int64_t>(host), static_cast<size_t>(host.numel())}));
  }
  return feed;
}

}  // namespace gradmesh::rank
