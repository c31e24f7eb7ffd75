#include "worker/rank/variables/weights_file.h"

#include <algorithm>
#include <array>

#include "ATen/ops/empty.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/model_files.h"
#include "common/program/variable_names.h"
#include "common/storage/safetensors.h"
#include "common/storage/weight_files.h"
#include "worker/rank/variables/pieces.h"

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

absl::Status Load(FileSystem& files, const SavedTensor& saved, const Shard& shard) {
  GM_ASSIGN_OR_RETURN(const auto file, files.Open(saved.path, FileSystem::Mode::kRead));
  const safetensors::Entry& entry = saved.entry;
  const auto* const known = std::ranges::find(kTypeNames, entry.type, &TypeName::name);
  if (known == kTypeNames.end()) {
    return BadInput("the type ", Quoted(entry.type), " is not supported");
  }
  return ForEachSlab(shard, [&](const Box& box, const at::Tensor& values) {
    const at::Tensor host = at::empty(box.shape, at::TensorOptions(known->type));
    GM_RETURN_IF_ERROR(
        safetensors::ReadSlice(*file, entry, box, static_cast<char*>(host.data_ptr())));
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

at::ScalarType SavedType(const Shard& shard) {
  return shard.values().is_floating_point() ? at::kFloat : shard.values().scalar_type();
}

absl::Status CheckFinite(const Site& site, const Shard& shard) {
  const Device& device = site.device();
  const at::Tensor count = device.Zeros({}, at::kDouble);
  device.kernels().CountNonFinite(device.stream(), DataOf<float>(shard.values()),
                                  shard.values().numel(), DataOf<double>(count));
  GM_ASSIGN_OR_RETURN(const at::Tensor found, site.ToHost(count));
  if (found.item<double>() == 0) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("training has left ", Quoted(shard.variable().name()),
                                            " not finite; lower the learning rate"));
}

absl::Status Save(File& file, const safetensors::Index& index, const Site& site,
                  const Shard& shard) {
  if (shard.variable().trainable()) GM_RETURN_IF_ERROR(CheckFinite(site, shard));
  return ForEachSlab(shard, [&](const Box& box, const at::Tensor& values) {
    GM_ASSIGN_OR_RETURN(const at::Tensor host, site.ToHost(values.to(SavedType(shard))));
    for (const std::string& name : StoredNamesOf(shard.variable())) {
      GM_RETURN_IF_ERROR(safetensors::WriteSlice(file, index.at(name), box,
                                                 static_cast<const char*>(host.data_ptr())));
    }
    return absl::OkStatus();
  });
}

}  // namespace

absl::Status LoadOrInitialize(FileSystem& files, const v1::ModelSpec& model, int64_t seed,
                              const Shards& shards) {
  GM_ASSIGN_OR_RETURN(const auto saved,
                      ListSavedTensors(files, {model.weights().begin(), model.weights().end()}));
  for (const auto& shard : shards) {
    const v1::Variable& variable = shard->variable();
    const std::vector<std::string> names = StoredNamesOf(variable);
    const auto name =
        std::ranges::find_if(names, [&](const std::string& each) { return saved.contains(each); });
    const SavedTensor* found = name == names.end() ? nullptr : &saved.at(*name);
    if (names.empty()) {
      LoadConstant(*shard);
    } else if (found != nullptr && std::ranges::equal(found->entry.shape, variable.shape())) {
      GM_RETURN_IF_ERROR(Annotate(found->path, Load(files, *found, *shard)));
    } else if (found == nullptr && variable.has_fill()) {
      shard->Initialize(seed);
    } else {
      return BadInput("the weights of ", Quoted(variable.name()),
                      " have changed since the job was prepared");
    }
  }
  return absl::OkStatus();
}

absl::Status SaveWeights(FileSystem& files, const std::string& path, const Site& site,
                         const v1::Program& program, const Shards& shards) {
  safetensors::Index index = checkpoint::ModelTensors(program);
  const std::string header = safetensors::LayOut(index);
  GM_ASSIGN_OR_RETURN(const auto file, files.Open(path, FileSystem::Mode::kWrite));
  if (site.rank() == 0) GM_RETURN_IF_ERROR(file->WriteAt(0, header));
  for (const auto& shard : shards) {
    if (shard->is_first_copy()) GM_RETURN_IF_ERROR(Save(*file, index, site, *shard));
  }
  return file->Sync();
}

}  // namespace gradmesh::rank
