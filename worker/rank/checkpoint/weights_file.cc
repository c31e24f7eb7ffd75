#include "worker/rank/checkpoint/weights_file.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "ATen/ops/empty.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/verified_uploads.h"
#include "common/compiler/ir/variable_names.h"
#include "common/storage/safetensors.h"
#include "common/storage/weight_files.h"
#include "worker/data/rekeying.h"
#include "worker/rank/parameters/box_packer.h"

namespace gradmesh::rank {
namespace {

struct TypeName {
  at::ScalarType type;
  std::string_view name;
};

constexpr std::array<TypeName, 10> kTypeNames = {{{at::kFloat, "F32"},
                                                  {at::kDouble, "F64"},
                                                  {at::kHalf, "F16"},
                                                  {at::kBFloat16, "BF16"},
                                                  {at::kLong, "I64"},
                                                  {at::kInt, "I32"},
                                                  {at::kShort, "I16"},
                                                  {at::kChar, "I8"},
                                                  {at::kByte, "U8"},
                                                  {at::kBool, "BOOL"}}};

// Calls visit(box, values) for parts of a shard that are small enough to copy and convert.
absl::Status ForEachSlab(const Shard& shard,
                         absl::FunctionRef<absl::Status(const Box&, const at::Tensor&)> visit) {
  int64_t at = 0;
  for (const Box& slab : Slabs(shard.box())) {
    GM_RETURN_IF_ERROR(
        visit(slab, shard.values().view(-1).narrow(0, at, slab.elements()).view(slab.shape)));
    at += slab.elements();
  }
  return absl::OkStatus();
}

absl::Status ChangedSincePrepared(const v1::Variable& variable) {
  return BadInput("the weights of ", Quoted(variable.name()),
                  " have changed since the job was prepared");
}

// Reads boxes of one saved tensor to the host.
class TensorReader {
 public:
  static absl::StatusOr<TensorReader> Open(LastOpenFile& files, const SavedTensor& saved) {
    GM_ASSIGN_OR_RETURN(const File* const file, files.Open(saved.path));
    const auto* const known = std::ranges::find(kTypeNames, saved.entry.type, &TypeName::name);
    if (known == kTypeNames.end()) {
      return BadInput("the type ", Quoted(saved.entry.type), " is not supported");
    }
    return TensorReader(file, saved.entry, known->type);
  }

  const std::vector<int64_t>& shape() const { return entry_.shape; }

  absl::StatusOr<at::Tensor> Read(const Box& box) const {
    at::Tensor host = at::empty(box.shape, at::TensorOptions(type_));
    GM_RETURN_IF_ERROR(
        safetensors::ReadSlice(*file_, entry_, box, static_cast<char*>(host.data_ptr())));
    return host;
  }

  // Reads like Read, but takes the positions along the first axis from `rows`.
  absl::StatusOr<at::Tensor> ReadRows(Box box, std::span<const int64_t> rows) const {
    box.shape[0] = std::ssize(rows);
    at::Tensor host = at::empty(box.shape, at::TensorOptions(type_));
    char* bytes = static_cast<char*>(host.data_ptr());
    box.shape[0] = 1;
    for (const int64_t row : rows) {
      box.offset[0] = row;
      GM_RETURN_IF_ERROR(safetensors::ReadSlice(*file_, entry_, box, bytes));
      bytes += box.elements() * host.element_size();
    }
    return host;
  }

 private:
  TensorReader(const File* file, safetensors::Entry entry, at::ScalarType type)
      : file_(file), entry_(std::move(entry)), type_(type) {}

  const File* file_;
  safetensors::Entry entry_;
  at::ScalarType type_;
};

absl::Status Load(LastOpenFile& files, const SavedTensor& saved, const Shard& shard) {
  GM_ASSIGN_OR_RETURN(const TensorReader reader, TensorReader::Open(files, saved));
  return ForEachSlab(shard, [&](const Box& box, const at::Tensor& values) {
    GM_ASSIGN_OR_RETURN(const at::Tensor host, reader.Read(box));
    values.copy_(host);
    return absl::OkStatus();
  });
}

// Copies the saved values of a box into `values`. Positions whose word or class is new keep their
// values. If `rows` has any, they are the saved positions along the first axis, in place of the
// box's.
absl::Status ReadByKey(const TensorReader& reader, const data::Rekeying& rekeying, const Box& box,
                       std::span<const int64_t> rows, at::Tensor& values) {
  Box source = box;
  std::map<int, at::Tensor> positions;
  for (const auto& [axis, keys] : rekeying.axes) {
    if (axis == 0) continue;
    source.offset[axis] = 0;
    source.shape[axis] = reader.shape()[axis];
    int64_t* former = DataOf<int64_t>(positions[axis] = at::empty({box.shape[axis]}, at::kLong));
    for (int64_t i = 0; i < box.shape[axis]; ++i) former[i] = keys.FormerOf(box.offset[axis] + i);
  }
  GM_ASSIGN_OR_RETURN(at::Tensor saved,
                      rows.empty() ? reader.Read(source) : reader.ReadRows(source, rows));
  at::Tensor is_known = at::empty({}, at::kBool).fill_(true);
  for (const auto& [axis, former] : positions) {
    saved = saved.index_select(axis, former.clamp_min(0));
    std::vector<int64_t> along(box.shape.size(), 1);
    along[axis] = -1;
    is_known = is_known.logical_and(former.ge(0).view(along));
  }
  values = saved.to(at::kFloat).mul(rekeying.negates ? -1 : 1).where(is_known, values);
  return absl::OkStatus();
}

// Loads the saved rows of a shard whose first axis is remapped. They are read in the order of the
// file, since each step back would be a request to an object store.
absl::Status LoadRowsByKey(const TensorReader& reader, const data::Rekeying& rekeying,
                           const RankContext& context, const Shard& shard) {
  constexpr int64_t kElementsAtOnce = 1 << 20;
  const Box& box = shard.box();
  if (box.elements() == 0) return absl::OkStatus();
  std::vector<std::pair<int64_t, int64_t>> moves;  // Each is a saved row and a row of the shard.
  for (int64_t row = 0; row < box.shape[0]; ++row) {
    const int64_t former = rekeying.axes.at(0).FormerOf(box.offset[0] + row);
    if (former != data::AxisSource::kNew) moves.emplace_back(former, row);
  }
  std::ranges::sort(moves);
  const at::Tensor table = shard.values().view(box.shape);
  const int64_t step = CeilDiv(kElementsAtOnce, box.elements() / box.shape[0]);
  for (int64_t first = 0; first < std::ssize(moves); first += step) {
    std::vector<int64_t> saved_rows(std::min(step, std::ssize(moves) - first));
    at::Tensor rows = at::empty({std::ssize(saved_rows)}, at::kLong);
    for (int64_t i = 0; i < std::ssize(saved_rows); ++i) {
      std::tie(saved_rows[i], DataOf<int64_t>(rows)[i]) = moves[first + i];
    }
    rows = rows.to(table.device());
    GM_ASSIGN_OR_RETURN(at::Tensor host, context.ToHost(table.index_select(0, rows)));
    GM_RETURN_IF_ERROR(ReadByKey(reader, rekeying, box, saved_rows, host));
    table.index_copy_(0, rows, host.to(table.options()));
  }
  return absl::OkStatus();
}

// Returns a normal distribution fitted to the first saved values. It fills the new positions of a
// variable that has no initializer.
absl::StatusOr<kernels::Distribution> DistributionLike(const TensorReader& reader) {
  GM_ASSIGN_OR_RETURN(at::Tensor sample, reader.Read(Slabs(Box::Whole(reader.shape())).at(0)));
  sample = sample.to(at::kDouble);
  const float deviation = sample.dim() < 2 ? 0 : sample.std(/*unbiased=*/false).item<float>();
  return kernels::Distribution{kernels::Distribution::Kind::kNormal, sample.mean().item<float>(),
                               deviation};
}

absl::Status LoadByKey(LastOpenFile& files, const SavedTensor& saved,
                       const data::Rekeying& rekeying, int64_t seed, const RankContext& context,
                       Shard& shard) {
  const v1::Variable& variable = shard.variable();
  std::vector<int64_t> shape = saved.entry.shape;
  for (const auto& [axis, keys] : rekeying.axes) shape[axis] = variable.shape(axis);
  if (!std::ranges::equal(shape, variable.shape()) || Product(saved.entry.shape) == 0) {
    return ChangedSincePrepared(variable);
  }
  GM_ASSIGN_OR_RETURN(const TensorReader reader, TensorReader::Open(files, saved));
  if (variable.has_fill()) {
    shard.Initialize(seed);
  } else {
    GM_ASSIGN_OR_RETURN(const kernels::Distribution like_saved, DistributionLike(reader));
    const uint64_t key = DeriveKey(DeriveKey(seed, "new keys"), variable.name());
    GM_RETURN_IF_ERROR(ForEachSlab(shard, [&](const Box& box, const at::Tensor& values) {
      const at::Tensor host = at::empty(box.shape, at::kFloat);
      kernels::CpuKernels().Fill({}, like_saved, key, Runs(shape, box), DataOf<float>(host));
      values.copy_(host);
      return absl::OkStatus();
    }));
  }
  if (rekeying.axes.contains(0)) return LoadRowsByKey(reader, rekeying, context, shard);
  return ForEachSlab(shard, [&](const Box& box, const at::Tensor& values) -> absl::Status {
    GM_ASSIGN_OR_RETURN(at::Tensor host, context.ToHost(values));
    GM_RETURN_IF_ERROR(ReadByKey(reader, rekeying, box, /*rows=*/{}, host));
    values.copy_(host);
    return absl::OkStatus();
  });
}

void LoadConstant(const Shard& shard) {
  const v1::Variable& variable = shard.variable();
  const at::Tensor whole = at::empty(Box::Whole(variable.shape()).shape,
                                     at::TensorOptions(shard.values().scalar_type()));
  variable.contents().copy(static_cast<char*>(whole.data_ptr()), whole.nbytes());
  shard.values().copy_(InArray(whole, shard.box()));
}

absl::Status LoadOrInitialize(FileSystem& files, const v1::Task& task, const RankContext& context,
                              const Shards& shards) {
  const v1::ModelSpec& model = task.spec().model();
  const int64_t seed = task.spec().seed();
  GM_ASSIGN_OR_RETURN(const auto saved,
                      ListSavedTensors(files, {model.weights().begin(), model.weights().end()},
                                       OtherNamesIn(task.train().program())));
  const v1::DataSummary& data = task.train().data();
  std::map<std::string, data::Rekeying> rekeyings;
  // Matching reads all the vocabularies, so ranks do it only if the prepare task has found a need.
  const auto has_moved = [](const auto& each) { return each.second.former_vocabulary_size() > 0; };
  const auto has_grown = [&](const v1::Variable& variable) {
    const auto found = saved.find(variable.name());
    return found != saved.end() && !std::ranges::equal(found->second.entry.shape, variable.shape());
  };
  if (std::ranges::any_of(data.features(), has_moved) ||
      std::ranges::any_of(task.train().program().variables(), has_grown)) {
    GM_ASSIGN_OR_RETURN(
        rekeyings, data::FindRekeyings(files, task.spec(), data, task.train().program(), saved));
  }
  std::vector<std::pair<Shard*, const SavedTensor*>> loads;
  for (const auto& shard : shards) {
    const std::vector<std::string> names = StoredNamesOf(shard->variable());
    const auto name =
        std::ranges::find_if(names, [&](const std::string& each) { return saved.contains(each); });
    loads.emplace_back(shard.get(), name == names.end() ? nullptr : &saved.at(*name));
  }
  // Each file is read from its start to its end.
  std::ranges::stable_sort(loads, {}, [](const auto& load) {
    using Place = std::pair<std::string_view, int64_t>;
    return load.second != nullptr ? Place(load.second->path, load.second->entry.offset) : Place();
  });
  LastOpenFile open(files);
  for (const auto& [shard, found] : loads) {
    const v1::Variable& variable = shard->variable();
    if (StoredNamesOf(variable).empty()) {
      LoadConstant(*shard);
    } else if (const auto rekeying = rekeyings.find(variable.name()); rekeying != rekeyings.end()) {
      const SavedTensor& tensor = saved.at(rekeying->second.tensor);
      GM_RETURN_IF_ERROR(
          Annotate(tensor.path, LoadByKey(open, tensor, rekeying->second, seed, context, *shard)));
    } else if (found != nullptr && std::ranges::equal(found->entry.shape, variable.shape())) {
      GM_RETURN_IF_ERROR(Annotate(found->path, Load(open, *found, *shard)));
    } else if (found == nullptr && variable.has_fill()) {
      shard->Initialize(seed);
    } else {
      return ChangedSincePrepared(variable);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<ShardedModel>> LoadModel(FileSystem& files, const v1::Task& task,
                                                        const RankContext& context) {
  GM_ASSIGN_OR_RETURN(auto model,
                      ShardedModel::Create(task.train().program(), task.spec().train(), context));
  if (task.train().checkpoint().empty()) {
    // The job may have waited long since it was prepared, so one rank verifies uploaded weights.
    const auto verified = checkpoint::VerifyingUploads(files, task.access());
    GM_RETURN_IF_ERROR(
        LoadOrInitialize(context.rank() == 0 ? *verified : files, task, context, model->shards()));
  }
  return model;
}

}  // namespace gradmesh::rank
