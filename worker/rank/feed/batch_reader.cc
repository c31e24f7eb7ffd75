#include "worker/rank/feed/batch_reader.h"

#include <algorithm>
#include <numeric>

#include "common/base/status.h"
#include "common/base/trace.h"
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
  for (int id = 0; id < graph.values_size(); ++id) {
    const v1::Value& value = graph.values(id);
    if (!value.has_feature()) continue;
    Input& input =
        reader.inputs_.emplace_back(Input{value.feature(), id, ToScalarType(value.type()),
                                          value.shape_size(), IsLookedUp(graph, id)});
    if (!summary.features().contains(value.feature())) continue;
    GM_ASSIGN_OR_RETURN(input.column,
                        data::Column::Open(files, spec.data(), summary, value.feature(), split));
  }
  return reader;
}

std::vector<Batch> BatchReader::Read(int64_t epoch, int64_t first) const {
  return Read(std::min(batch_size_, rows_ - first),
              [&](Range part) { return RowsAt(epoch, {first + part.begin, first + part.end}); });
}

std::vector<Batch> BatchReader::Read(std::span<const int64_t> rows) const {
  return Read(std::ssize(rows), [&](Range part) {
    return std::vector(rows.begin() + part.begin, rows.begin() + part.end);
  });
}

std::vector<Batch> BatchReader::Read(int64_t count,
                                     absl::FunctionRef<std::vector<int64_t>(Range)> rows_at) const {
  const Trace::Span span("data", "read a batch");
  // Padding follows from the whole batch, so that it is the same on any mesh.
  const bool is_ragged = std::ranges::any_of(
      inputs_, [](const Input& input) { return input.column && input.column->is_ragged(); });
  const std::vector<int64_t> global_rows = rows_at({0, is_ragged ? count : 0});

  std::vector<Batch> batches(mixes_rows_ ? 1 : MicroBatchCount(site_->plan(), count));
  for (int64_t i = 0; i < std::ssize(batches); ++i) {
    Batch& batch = batches[i] = ShareOf(EvenShare(count, std::ssize(batches), i));
    batch.global_rows = count;
    const std::vector<int64_t> rows = rows_at(batch.is_filler() ? Range{0, 1} : batch.share);
    batch.staged = site_->device().Stage([&] {
      for (const Input& input : inputs_) {
        if (input.column) batch.feeds[input.value] = ReadFeed(input, rows, global_rows);
      }
    });
  }
  return batches;
}

std::map<std::string, const data::Column*> BatchReader::columns() const {
  std::map<std::string, const data::Column*> columns;
  for (const Input& input : inputs_) {
    if (input.column) columns[input.feature] = &*input.column;
  }
  return columns;
}

void BatchReader::Replace(const std::string& feature, const at::Tensor& ids, Batch& batch) const {
  batch.staged = site_->device().Stage([&] {
    for (const Input& input : inputs_) {
      if (input.feature != feature) continue;
      const at::Tensor host = site_->device().HostBuffer(ids.sizes().vec(), at::kLong);
      batch.feeds[input.value] = Upload(input, host.copy_(ids));
    }
  });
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
  const v1::FeatureSummary::Form form = input.column->summary().form();
  if (form == v1::FeatureSummary::SPARSE) {
    return {.row_use =
                std::make_shared<RowUse>(RowUse::Product(device, input.column->ReadSparse(rows)))};
  }
  std::vector<int64_t> shape = input.column->RowShape(global_rows);
  const int64_t row_elements = Product(shape);
  shape.insert(shape.begin(), std::ssize(rows));
  shape.resize(input.dimensions, 1);
  const at::Tensor host =
      device.HostBuffer(shape, form == v1::FeatureSummary::IDS ? at::kLong : at::kFloat);
  input.column->ReadDense(rows, row_elements, host.data_ptr());
  return Upload(input, host);
}

Feed BatchReader::Upload(const Input& input, const at::Tensor& host) const {
  const Device& device = site_->device();
  Feed feed = {device.Upload(host.to(input.type))};
  if (input.is_looked_up && host.scalar_type() == at::kLong) {
    feed.row_use = std::make_shared<RowUse>(
        RowUse::Lookup(device, {DataOf<int64_t>(host), static_cast<size_t>(host.numel())}));
  }
  return feed;
}

}  // namespace gradmesh::rank
