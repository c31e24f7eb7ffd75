#include "worker/rank/variables/weights_file.h"

#include <algorithm>
#include <array>

#include "ATen/ops/empty.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/safetensors.h"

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

absl::Status Load(const File& file, const safetensors::Entry& entry, const Shard& shard) {
  const at::ScalarType type = std::ranges::find(kTypeNames, entry.type, &TypeName::name)->type;
  return ForEachSlab(shard, [&](const Box& box, const at::Tensor& values) {
    const at::Tensor host = at::empty(box.shape, at::TensorOptions(type));
    GM_RETURN_IF_ERROR(
        safetensors::ReadSlice(file, entry, box, static_cast<char*>(host.data_ptr())));
    values.copy_(host);
    return absl::OkStatus();
  });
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

absl::Status Save(File& file, const safetensors::Entry& entry, const Site& site,
                  const Shard& shard) {
  if (shard.variable().trainable()) GM_RETURN_IF_ERROR(CheckFinite(site, shard));
  return ForEachSlab(shard, [&](const Box& box, const at::Tensor& values) {
    GM_ASSIGN_OR_RETURN(const at::Tensor host, site.ToHost(values.to(SavedType(shard))));
    return safetensors::WriteSlice(file, entry, box, static_cast<const char*>(host.data_ptr()));
  });
}

}  // namespace

absl::Status LoadOrInitialize(FileSystem& files, const std::string& path, int64_t seed,
                              const Shards& shards) {
  std::unique_ptr<File> file;
  safetensors::Index index;
  if (!path.empty()) {
    GM_ASSIGN_OR_RETURN(file, files.Open(path, FileSystem::Mode::kRead));
    GM_ASSIGN_OR_RETURN(index, safetensors::ReadIndex(*file));
  }
  for (const auto& shard : shards) {
    const v1::Variable& variable = shard->variable();
    const auto found = index.find(variable.name());
    if (found != index.end() && std::ranges::equal(found->second.shape, variable.shape())) {
      GM_RETURN_IF_ERROR(Annotate(path, Load(*file, found->second, *shard)));
    } else if (found == index.end() && variable.has_fill()) {
      shard->Initialize(seed);
    } else {
      return BadInput(path, " has changed since the job was prepared");
    }
  }
  return absl::OkStatus();
}

absl::Status SaveWeights(FileSystem& files, const std::string& path, const Site& site,
                         const Shards& shards) {
  safetensors::Index index;
  for (const auto& shard : shards) {
    const v1::Variable& variable = shard->variable();
    index[variable.name()] = {
        std::string(std::ranges::find(kTypeNames, SavedType(*shard), &TypeName::type)->name),
        {variable.shape().begin(), variable.shape().end()}};
  }
  const std::string header = safetensors::LayOut(index);
  GM_ASSIGN_OR_RETURN(const auto file, files.Open(path, FileSystem::Mode::kWrite));
  if (site.rank() == 0) GM_RETURN_IF_ERROR(file->WriteAt(0, header));
  for (const auto& shard : shards) {
    if (shard->is_first_copy()) {
      GM_RETURN_IF_ERROR(Save(*file, index.at(shard->variable().name()), site, *shard));
    }
  }
  return file->Sync();
}

}  // namespace gradmesh::rank
