#include "worker/rank/ops/token_packing.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <optional>
#include "ATen/TensorOperators.h"
#include "ATen/ops/stack.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/ops/attention_call.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/linear_map.h"
#include "worker/rank/ops/random_stream.h"

namespace gradmesh::rank {
namespace {

// These two change between five dimensions and [tokens, before, between, after].
at::Tensor ByToken(const at::Tensor& x, bool positions_first) {
  return (positions_first ? x.permute({3, 1, 0, 2, 4}) : x.permute({1, 3, 0, 2, 4})).flatten(0, 1);
}

at::Tensor FromTokens(const at::Tensor& x, int64_t rows, bool positions_first) {
  const at::Tensor apart = x.unflatten(0, {rows, x.size(0) / rows});
  return positions_first ? apart.permute({2, 1, 3, 0, 4}) : apart.permute({2, 0, 3, 1, 4});
}

template <bool kPacks>
at::Tensor MoveTokensKernel(const at::Tensor& x, const at::Tensor& tokens,
                            ListArgument<int64_t> sizes, bool positions_first,
                            ListArgument<int64_t> shape) {
  const TokenPacking packing = {
      tokens, {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]}, positions_first};
  return (kPacks ? packing.Pack(x) : packing.Unpack(x)).reshape(shape.ToVector());
}

// Returns whether each query sees each key, as [B or 1, queries or 1, keys or 1]. With a
// `causal_length`, no query sees a later one of so many keys.
at::Tensor Visibility(at::Tensor mask, std::optional<int64_t> causal_length = std::nullopt) {
  while (mask.dim() < 4) mask = mask.unsqueeze(0);
  if (causal_length) mask = WithCausalMask(mask, *causal_length, *causal_length);
  if (mask.scalar_type() != at::kBool) {
    // No finite score makes up for such a distance, so the softmax gives these keys exactly zero.
    constexpr double kHiding = 1e30;
    const at::Tensor bias = mask.to(at::kFloat);
    mask = (bias.amax(-1, /*keepdim=*/true) - bias)
               .gt(kHiding)
               .logical_or(bias.isneginf())
               .logical_not();
  }
  return mask.size(1) == 1 ? mask.squeeze(1) : mask.any(1);
}

// Finds the tokens that the losses need, and all that those attend to. `masks` belong to attentions
// among these tokens, and `other_masks` to attentions all of whose queries are computed.
class FindTokensKernel {
 public:
  explicit FindTokensKernel(const Binding& binding) : context_(binding.context) {}

  absl::StatusOr<torch::jit::Stack> operator()(Pass& /*pass*/, int64_t rows, int64_t length,
                                               ListArgument<at::Tensor> needed,
                                               ListArgument<at::Tensor> masks,
                                               ListArgument<int64_t> causal,
                                               ListArgument<at::Tensor> other_masks) const {
    const Device& device = context_.device();
    at::Tensor counted = device.Zeros({rows, length}, at::kBool);
    for (const at::Tensor& each : needed.ToVector()) counted = counted.logical_or(each);
    // Not every operator takes a tensor of no tokens, so the first token stands in then.
    if (counted.numel() > 0) counted[0][0].logical_or_(counted.any().logical_not());
    at::Tensor visible = counted;
    for (const at::Tensor& mask : other_masks.ToVector()) {
      visible = visible.logical_or(Visibility(mask).any(1));
    }
    std::vector<at::Tensor> sees;
    sees.reserve(masks.size());
    for (size_t i = 0; i < masks.size(); ++i) {
      sees.push_back(Visibility(masks[i], causal[i] != 0 ? std::optional(length) : std::nullopt));
    }
    const auto widened = [&](at::Tensor tokens) {
      for (const at::Tensor& mask : sees) {
        tokens = tokens.logical_or(mask.logical_and(tokens.unsqueeze(2)).any(1));
      }
      return tokens;
    };
    // One round is mostly enough, so the host waits for a GPU only once.
    while (true) {
      const at::Tensor before = widened(visible);
      visible = widened(before);
      GM_ASSIGN_OR_RETURN(const at::Tensor host,
                          context_.ToHost(at::stack({counted, before, visible})));
      if (host[1].equal(host[2])) return ListsOf(host[0], host[2]);
    }
  }

 private:
  torch::jit::Stack ListsOf(const at::Tensor& is_counted, const at::Tensor& is_visible) const {
    std::vector<int64_t> counted;
    std::vector<int64_t> visible;
    std::vector<int64_t> counted_in_visible;
    const bool* const counts = DataOf<bool>(is_counted);
    const bool* const is_seen = DataOf<bool>(is_visible);
    for (int64_t token = 0; token < is_visible.numel(); ++token) {
      if (counts[token]) {
        counted.push_back(token);
        counted_in_visible.push_back(std::ssize(visible));
      }
      if (is_seen[token]) visible.push_back(token);
    }
    const Device& device = context_.device();
    return {device.Upload(std::move(counted)), device.Upload(std::move(visible)),
            device.Upload(std::move(counted_in_visible))};
  }

  const RankContext& context_;
};

// A CPU mostly fuses this node with its neighbors, and then draws only for the packed tokens.
class PackedDropoutKernel {
 public:
  explicit PackedDropoutKernel(const Binding& binding)
      : device_(binding.context.device()), stream_(binding, binding.value("x")) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x, double rate, const at::Tensor& tokens,
                        int64_t length, bool positions_first) const {
    if (!pass.training || rate == 0 || x.numel() == 0) return x;
    const int64_t rows = pass.batch.tensor_rows();
    const TokenPacking packing = {tokens,
                                  {1, positions_first ? length : rows, 1,
                                   positions_first ? rows : length, x.numel() / tokens.numel()},
                                  positions_first};
    const DropoutMask mask = {
        device_, rate, stream_.Key(pass),
        stream_.WithRowsIn(positions_first ? 3 : 1).GlobalPart(pass.batch, packing.sizes)};
    const auto drop = [packing, mask](const at::Tensor& packed) {
      return packing.Pack(mask(packing.Unpack(packed))).reshape(packed.sizes());
    };
    return ApplyLinearMap(x, drop, drop);
  }

 private:
  const Device& device_;
  const RandomStream stream_;
};

}  // namespace

at::Tensor TokenPacking::Pack(const at::Tensor& padded) const {
  const at::Tensor all = ByToken(padded.reshape(sizes), positions_first);
  return FromTokens(tokens.numel() == all.size(0) ? all : all.index_select(0, tokens), 1,
                    positions_first);
}

at::Tensor TokenPacking::Unpack(const at::Tensor& packed) const {
  const int64_t count = tokens.numel();
  at::Tensor all = ByToken(packed.reshape({sizes[0], positions_first ? count : 1, sizes[2],
                                           positions_first ? 1 : count, sizes[4]}),
                           positions_first);
  if (count < sizes[1] * sizes[3]) {
    all = all.new_zeros({sizes[1] * sizes[3], sizes[0], sizes[2], sizes[4]})
              .index_copy_(0, tokens, all);
  }
  return FromTokens(all, sizes[positions_first ? 3 : 1], positions_first);
}

void AddPackingKernels(KernelRegistry& kernels) {
  kernels.Add<FindTokensKernel>("lowered.find_tokens");
  kernels.Add("lowered.pack", MoveTokensKernel<true>);
  kernels.Add("lowered.unpack", MoveTokensKernel<false>);
  kernels.Add<PackedDropoutKernel>("lowered.packed_dropout");
}

}  // namespace gradmesh::rank
