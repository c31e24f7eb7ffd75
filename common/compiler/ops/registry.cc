#include "common/compiler/ops/registry.h"

#include <array>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_split.h"
#include "common/compiler/ops/aten_operators.inc"

namespace gradmesh::ops {
namespace {

struct Group {
  Trait trait;
  // Ours have their prefix, and ATen's have none.
  std::string_view names;
};

constexpr std::string_view kReshaping =
    "_unsafe_view flatten reshape squeeze unflatten unsqueeze view";
constexpr std::string_view kRearranging =
    "cat chunk expand narrow permute select slice split split_with_sizes t transpose unbind";
constexpr std::string_view kGentleElementwise =
    "abs add alias celu clone contiguous detach div elu gelu gradmesh.dropout hardsigmoid "
    "hardswish "
    "hardtanh leaky_relu masked_fill maximum minimum mish mul neg relu relu6 rsub selu silu sub "
    "tanh where";

constexpr auto kGroups = std::to_array<Group>({
    {kAllowedAten, kAtenOperators},
    {kElementwise, kGentleElementwise},
    {kElementwise,
     "_to_copy clamp clamp_max clamp_min cos erf exp log_sigmoid pow sigmoid sin softplus square "
     "to"},
    {kReshapes, kReshaping},
    {kRearranges, kRearranging},
    {kProduct,
     "addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d convolution einsum "
     "gradmesh.attention gradmesh.convolution gradmesh.from_heads gradmesh.linear "
     "gradmesh.recurrent gradmesh.to_heads matmul mm tensordot"},
    {kSafeIn16Bits, kGentleElementwise},
    {kSafeIn16Bits, kReshaping},
    {kSafeIn16Bits, kRearranging},
    {kSafeIn16Bits,
     "amax constant_pad_nd flip gradmesh.by_mode gradmesh.pool lowered.gather_rows "
     "lowered.pad_part "
     "lowered.scatter_rows lowered.take_part max_pool1d max_pool2d stack sym_numel sym_size"},
    {kNormalizes, "gradmesh.batch_norm group_norm layer_norm rms_norm"},
    {kKeepsNothing,
     "_to_copy add cat clone contiguous flip gradmesh.by_mode gradmesh.dropout gradmesh.lookup "
     "gradmesh.sparse_matmul lowered.gather_rows lowered.pad_part lowered.scatter_rows "
     "lowered.take_part mean neg sub sum sym_size to"},
    {kKeepsResult, "_log_softmax _softmax exp log_softmax relu sigmoid softmax tanh"},
});

}  // namespace

std::string_view AtenName(std::string_view op) {
  constexpr std::string_view kPrefix = "aten.";
  if (!op.starts_with(kPrefix)) return "";
  op.remove_prefix(kPrefix.size());
  const size_t dot = op.find('.');
  return dot != std::string_view::npos && dot == op.rfind('.') ? op.substr(0, dot) : "";
}

bool Has(std::string_view op, Trait trait) {
  static const auto* const traits = [] {
    auto* by_name = new absl::flat_hash_map<std::string_view, unsigned>;
    for (const Group& group : kGroups) {
      for (const std::string_view name :
           absl::StrSplit(group.names, absl::ByAnyChar(" \n"), absl::SkipEmpty())) {
        (*by_name)[name] |= 1U << group.trait;
      }
    }
    return by_name;
  }();
  const bool has_prefix = IsOurs(op) || op.starts_with("lowered.");
  const auto found = traits->find(has_prefix ? op : AtenName(op));
  return found != traits->end() && (found->second >> trait & 1) != 0;
}

}  // namespace gradmesh::ops
