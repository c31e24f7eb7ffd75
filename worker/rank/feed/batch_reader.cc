#include "worker/rank/feed/batch_reader.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "c10/core/StreamGuard.h"
#include "common/base/parallel.h"
#include "common/base/status.h"
#include "common/base/trace.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/ops/registry.h"
#include "worker/data/permutation.h"
#include "worker/data/prepared_folder.h"

namespace gradmesh::rank {
namespace {

bool IsArgument(const v1::Graph& graph, int value, std::string_view op, std::string_view name) {
  return std::ranges::any_of(graph.nodes(), [&](const v1::Node& node) {
    return ops::Is(node, {op}) && ops::ArgumentOf(node, name).value() == value;
  });
}

std::vector<int64_t> PartOf(std::span<const int64_t> rows, Range part) {
  return {rows.begin() + part.begin, rows.begin() + part.end};
}

std::vector<Range> MicroBatchesOf(const v1::Plan& plan, Range rows) {
  std::vector<Range> parts = EvenShares(rows.size(), MicroBatchCount(plan, rows.size()));
  for (Range& part : parts) part = {rows.begin + part.begin, rows.begin + part.end};
  return parts;
}

// Returns the rows of a micro-batch that `size` ranks, from `first` on, take together.
Range ShareOfRanks(const v1::Plan& plan, Range micro_batch, int first, int size) {
  return {micro_batch.begin + BatchShare(plan, micro_batch.size(), first).begin,
          micro_batch.begin + BatchShare(plan, micro_batch.size(), first + size - 1).end};
}

// Returns a plan that divides rows among `size` ranks, from `first` on, as if there were no others.
v1::Plan PlanOfRanks(const v1::Plan& plan, int first, int size) {
  v1::Plan part;
  const auto rows = plan.batch_rows().begin() + first;
  part.mutable_batch_rows()->Assign(rows, rows + size);
  part.set_micro_batch_rows(plan.micro_batch_rows());
  return part;
}

}  // namespace

std::map<std::vector<int64_t>, std::vector<int64_t>> GroupByLengths(
    std::span<const data::Column* const> columns, std::span<const int64_t> rows) {
  std::vector<std::vector<int64_t>> lengths(rows.size());
  for (const data::Column* column : columns) {
    const std::vector<int64_t> own = ValueOrThrow(column->Lengths(rows));
    for (size_t i = 0; i < rows.size(); ++i) lengths[i].push_back(own[i]);
  }
  std::map<std::vector<int64_t>, std::vector<int64_t>> groups;
  for (size_t i = 0; i < rows.size(); ++i) groups[lengths[i]].push_back(rows[i]);
  return groups;
}

absl::StatusOr<BatchReader> BatchReader::Open(FileSystem& files, const v1::Task& task,
                                              data::Split split, const RankContext& context) {
  const v1::JobSpec& spec = task.spec();
  const v1::DataSummary& summary = task.train().data();
  const v1::Graph& graph = task.train().program().graph();
  const bool training = split == data::kTrain;

  GM_ASSIGN_OR_RETURN(data::PreparedFolder folder,
                      data::PreparedFolder::Open(files, summary.directory(),
                                                 {task.local_cache(), task.local_cache_limit()}));
  BatchReader reader(context);
  reader.data_ = &summary;
  reader.needs_equal_lengths_ = graph.has_ignores_padding() && !graph.ignores_padding();
  // Ranks along `model` exchange activations. A buffer's update and the side that a branch takes
  // may depend on a length, and must be the same on all ranks.
  const bool branches = std::ranges::any_of(
      graph.nodes(), [](const v1::Node& node) { return ops::Has(node, v1::Trait::STARTS_BRANCH); });
  reader.ranks_with_equal_lengths_ =
      graph.updates().empty() && !branches ? context.mesh().model() : context.world().size();
  reader.reads_sequences_ =
      training && std::ranges::any_of(graph.nodes(), [](const v1::Node& node) {
        const v1::RowRule::Kind rule = ops::DefinitionOf(node).rows();
        return rule == v1::RowRule::ATTENTION || rule == v1::RowRule::RECURRENT;
      });
  reader.rows_ = training ? summary.train_rows() : summary.eval_rows();
  reader.batch_size_ = training ? spec.train().batch_size() : spec.eval().batch_size();
  if (training && spec.data().shuffle()) reader.shuffle_key_ = DeriveKey(spec.seed(), "shuffle");
  reader.evaluation_key_ = DeriveKey(spec.seed(), "evaluation");
  for (int id = 0; id < graph.values_size(); ++id) {
    const v1::Value& value = graph.values(id);
    if (!value.has_feature()) continue;
    Input& input = reader.inputs_.emplace_back(
        Input{value.feature(), id, ToScalarType(value.type()), value.shape_size(),
              IsArgument(graph, id, "gradmesh.lookup", "ids"),
              IsArgument(graph, id, "gradmesh.real_positions", "feature")});
    if (!summary.features().contains(value.feature())) continue;
    GM_ASSIGN_OR_RETURN(input.column,
                        data::Column::Open(folder, spec.data(), summary, value.feature(), split));
    input.decoder = MediaDecoder::For(task, value.feature(), split);
    reader.is_ragged_ |= input.column->is_ragged();
  }
  return reader;
}

std::vector<Batch> BatchReader::Read(int64_t epoch, int64_t first) const {
  const int64_t count = std::min(batch_size_, rows_ - first);
  const auto rows_at = [&](Range part) {
    return RowsAt(epoch, {first + part.begin, first + part.end});
  };
  std::vector<Batch> batches = needs_equal_lengths_ && is_ragged_
                                   ? ReadByLengths(epoch, rows_at({0, count}))
                                   : ReadPadded(epoch, count, rows_at);
  const int64_t tokens = reads_sequences_ ? CountTokens(rows_at({0, count})) : 0;
  for (Batch& batch : batches) batch.global_tokens = tokens;
  return Keyed(std::move(batches), first);
}

// Labels and masks are lists of ids beside the text, so only the longest feature counts.
int64_t BatchReader::CountTokens(std::span<const int64_t> rows) const {
  int64_t most = 0;
  for (const Input& input : inputs_) {
    if (!input.column || input.column->summary().form() != v1::FeatureSummary::IDS ||
        input.column->summary().shape().empty()) {
      continue;
    }
    const int64_t longest = input.column->summary().shape(0);
    int64_t tokens = longest * std::ssize(rows);
    if (input.column->is_ragged()) {
      const std::vector<int64_t> lengths = ValueOrThrow(input.column->Lengths(rows));
      tokens = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
    }
    if (longest > 1) most = std::max(most, tokens);
  }
  return most;
}

std::vector<Batch> BatchReader::Read(std::span<const int64_t> rows) const {
  return Keyed(ReadPadded(/*epoch=*/0, std::ssize(rows), std::bind_front(PartOf, rows)),
               rows.empty() ? 0 : rows.front());
}

std::vector<Batch> BatchReader::Keyed(std::vector<Batch> batches, int64_t first) const {
  for (Batch& batch : batches) batch.evaluation_key = RandomBits(evaluation_key_, first);
  return batches;
}

std::vector<Batch> BatchReader::ReadPadded(int64_t epoch, int64_t count, RowFinder rows_at) const {
  const Trace::Span span("data", "read a batch");
  // Padding follows from the rows of all ranks, so that it is the same on any mesh.
  const std::vector<int64_t> global_rows = rows_at(is_ragged_ ? Range{0, count} : Range{});
  std::vector<Batch> batches;
  for (const Range micro_batch : MicroBatchesOf(context_->plan(), {0, count})) {
    Batch& batch = batches.emplace_back(ShareOf(context_->plan(), context_->rank(), micro_batch));
    Stage(epoch, count, rows_at(batch.is_dummy() ? Range{0, 1} : batch.share), global_rows, batch);
  }
  return batches;
}

// The sorted order depends only on the whole batch, so a row has the same position on any mesh.
// Each group of ranks that needs equal lengths takes its share of the sorted rows, and cuts that
// where the lengths change.
std::vector<Batch> BatchReader::ReadByLengths(int64_t epoch, std::vector<int64_t> rows) const {
  const Trace::Span span("data", "read a batch");
  std::vector<const data::Column*> ragged;
  for (const Input& input : inputs_) {
    if (input.column && input.column->is_ragged()) ragged.push_back(&*input.column);
  }
  const auto by_lengths = GroupByLengths(ragged, rows);
  absl::flat_hash_map<int64_t, int64_t> position_of;
  for (int64_t position = 0; position < std::ssize(rows); ++position) {
    position_of[rows[position]] = position;
  }
  rows.clear();
  std::vector<Range> runs;
  for (const auto& [lengths, alike] : by_lengths) {
    runs.push_back({std::ssize(rows), std::ssize(rows) + std::ssize(alike)});
    rows.insert(rows.end(), alike.begin(), alike.end());
  }

  const int64_t count = std::ssize(rows);
  std::vector<Batch> batches;
  const auto add = [&](const v1::Plan& plan, int rank, Range micro_batch) {
    Batch& batch = batches.emplace_back(ShareOf(plan, rank, micro_batch));
    const std::vector<int64_t> own =
        batch.is_dummy() ? std::vector{rows[micro_batch.begin]} : PartOf(rows, batch.share);
    Stage(epoch, count, own, own, batch);
    batch.positions.emplace();
    for (const int64_t row : PartOf(rows, batch.share)) {
      batch.positions->push_back(position_of[row]);
    }
  };
  const int size = ranks_with_equal_lengths_;
  size_t most_micro_batches = 0;
  for (int first = 0; first < context_->plan().batch_rows_size(); first += size) {
    const Range share = ShareOfRanks(context_->plan(), {0, count}, first, size);
    const v1::Plan plan = PlanOfRanks(context_->plan(), first, size);
    std::vector<Range> micro_batches;
    for (const Range run : runs) {
      const Range part = {std::max(run.begin, share.begin), std::min(run.end, share.end)};
      if (part.begin >= part.end) continue;
      std::ranges::copy(MicroBatchesOf(plan, part), std::back_inserter(micro_batches));
    }
    most_micro_batches = std::max(most_micro_batches, micro_batches.size());
    if (context_->rank() / size != first / size) continue;
    for (const Range each : micro_batches) add(plan, context_->rank() - first, each);
  }
  // Embedding tables and FSDP need every rank in each micro-batch, so a rank with fewer
  // micro-batches adds dummy ones.
  while (batches.size() < most_micro_batches) add(context_->plan(), context_->rank(), {});
  return batches;
}

void BatchReader::Stage(int64_t epoch, int64_t count, std::span<const int64_t> rows,
                        std::span<const int64_t> padded_like, Batch& batch) const {
  batch.global_rows = count;
  batch.data = data_;
  // One thread that groups the ids of many tables would starve a GPU. A CPU's threads are busy
  // with the step.
  constexpr int64_t kLeastRowsForThreads = 4096;
  const Device& device = context_->device();
  const bool takes_threads = device.gpu() != nullptr && std::ssize(rows) >= kLeastRowsForThreads;
  std::vector<Feed> feeds(inputs_.size());
  const auto read = [&](size_t i) {
    if (!inputs_[i].column) return absl::OkStatus();
    const c10::OptionalStreamGuard guard(device.copy_stream());
    feeds[i] = ReadFeed(inputs_[i], epoch, rows, padded_like);
    return absl::OkStatus();
  };
  batch.staged = device.Stage([&] {
    ThrowIfError(ForEachInParallel(
        inputs_.size(), takes_threads ? std::max(1, context_->plan().threads()) : 1, read));
  });
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i].column) batch.feeds[inputs_[i].value] = std::move(feeds[i]);
  }
}

std::map<std::string, const data::Column*> BatchReader::columns() const {
  std::map<std::string, const data::Column*> columns;
  for (const Input& input : inputs_) {
    if (input.column) columns[input.feature] = &*input.column;
  }
  return columns;
}

void BatchReader::Replace(const std::string& feature, const at::Tensor& ids, Batch& batch) const {
  batch.staged = context_->device().Stage([&] {
    for (const Input& input : inputs_) {
      if (input.feature != feature) continue;
      const at::Tensor host = context_->device().HostBuffer(ids.sizes().vec(), at::kLong);
      Feed& feed = batch.feeds[input.value] = Upload(input, host.copy_(ids));
      if (!input.needs_real_positions) continue;
      feed.real_positions = context_->device().Upload(
          context_->device().HostBuffer(ids.sizes().vec(), at::kBool).fill_(true));
    }
  });
}

Batch BatchReader::ShareOf(const v1::Plan& plan, int rank, Range micro_batch) const {
  const int size = context_->mesh().model();
  const int first = rank / size * size;
  Batch batch = {.share = ShareOfRanks(plan, micro_batch, rank, 1),
                 .group = ShareOfRanks(plan, micro_batch, first, size)};
  for (int each = first; each < first + size; ++each) {
    const Range share = ShareOfRanks(plan, micro_batch, each, 1);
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

Feed BatchReader::ReadFeed(const Input& input, int64_t epoch, std::span<const int64_t> rows,
                           std::span<const int64_t> global_rows) const {
  const Device& device = context_->device();
  const v1::FeatureSummary::Form form = input.column->summary().form();
  if (form == v1::FeatureSummary::SPARSE) {
    return {.lookup_index = std::make_shared<LookupIndex>(
                LookupIndex::Product(device, ValueOrThrow(input.column->ReadSparse(rows))))};
  }
  std::vector<int64_t> shape = ValueOrThrow(input.column->RowShape(global_rows));
  const int64_t row_elements = Product(shape);
  shape.insert(shape.begin(), std::ssize(rows));
  shape.resize(input.dimensions, 1);
  const at::ScalarType numbers = input.column->summary().is_float64() ? at::kDouble : at::kFloat;
  const at::Tensor host =
      device.HostBuffer(shape, form == v1::FeatureSummary::IDS ? at::kLong : numbers);
  ThrowIfError(input.decoder
                   ? input.decoder->Read(*input.column, epoch, rows, row_elements, host.data_ptr())
                   : input.column->ReadDense(rows, row_elements, host.data_ptr()));
  Feed feed = Upload(input, host);
  if (!input.needs_real_positions || shape.size() < 2) return feed;
  const at::Tensor real = device.HostBuffer({shape[0], shape[1]}, at::kBool);
  bool* position = DataOf<bool>(real);
  for (const int64_t stored : ValueOrThrow(input.column->Lengths(rows))) {
    const int64_t length = std::min(stored, shape[1]);
    position = std::fill_n(std::fill_n(position, length, true), shape[1] - length, false);
  }
  feed.real_positions = device.Upload(real);
  return feed;
}

Feed BatchReader::Upload(const Input& input, const at::Tensor& host) const {
  const Device& device = context_->device();
  Feed feed = {device.Upload(host.to(input.type))};
  if (input.is_looked_up && host.scalar_type() == at::kLong) {
    feed.lookup_index = std::make_shared<LookupIndex>(
        LookupIndex::Lookup(device, {DataOf<int64_t>(host), static_cast<size_t>(host.numel())}));
  }
  return feed;
}

}  // namespace gradmesh::rank
