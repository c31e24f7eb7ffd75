// Implements attention: as a Program states it, and as the rewrites leave it.
#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "ATen/TensorOperators.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "ATen/ops/where.h"
#include "ATen/ops/zeros_like.h"
#include "torch/csrc/autograd/autograd.h"
#include "worker/rank/ops/attention_call.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/linear_map.h"
#include "worker/rank/ops/manual_gradient.h"
#include "worker/rank/ops/token_packing.h"

namespace gradmesh::rank {
namespace {

// Returns the softmax weights that fused attention would use, so that our dropout can act on them.
// A query that may see no key gets zeros. `first` is the position of the first query.
at::Tensor AttentionWeights(const at::Tensor& query, const at::Tensor& key, const at::Tensor& mask,
                            bool causal, double scale, int64_t first = 0) {
  // Scaling first keeps the product within the range of float16.
  at::Tensor scores = (query * scale).matmul(key.transpose(-2, -1));
  if (causal) {
    const at::Tensor later =
        at::ones({query.size(-2), key.size(-2)}, query.options().dtype(at::kBool));
    scores = scores.masked_fill(later.triu(1 + first), -INFINITY);
  }
  if (!mask.defined()) return scores.softmax(-1);
  scores = mask.scalar_type() == at::kBool ? scores.masked_fill(mask.logical_not(), -INFINITY)
                                           : scores + mask;
  const at::Tensor blind = scores.isneginf().all(-1, /*keepdim=*/true);
  return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0);
}

// Runs LibTorch's fused kernels, which take no dropout of ours and only one mask.
at::Tensor LibraryAttention(const Device& device, const AttentionCall& call) {
  at::Tensor mask = call.mask;
  if (mask.defined() && mask.size(-1) != call.key.size(-2)) {
    // CUDA's fused attention refuses a mask that it has to broadcast over the keys.
    std::vector<int64_t> shape = mask.sizes().vec();
    shape.back() = call.key.size(-2);
    mask = mask.expand(shape).contiguous();
  }
  device.PrepareAttention(mask.defined());
  return at::scaled_dot_product_attention(call.query, call.key, call.value,
                                          mask.defined() ? std::optional(mask) : std::nullopt, 0,
                                          call.causal, call.scale);
}

// Computes an attention from LibTorch's operators for a block of queries at a time, and again in
// the backward pass, so that only one block's weights exist. It takes padded tensors.
class BlockwiseAttention {
 public:
  BlockwiseAttention(const Device& device, const AttentionCall& call)
      : causal_(call.causal), scale_(call.scale) {
    for (const at::Tensor& input : {call.query, call.key, call.value, call.mask}) {
      inputs_.push_back(Detached(input));
      needs_gradient_.push_back(NeedsGradient(input));
    }
    // A GPU needs larger blocks to be busy, and a CPU smaller ones to stay in its cache.
    const int64_t most_weights = device.gpu() != nullptr ? 1 << 24 : 1 << 20;
    const std::vector<int64_t> shape = call.WeightsShape();
    const int64_t queries = std::max<int64_t>(16, most_weights / (Product(shape) / shape[2]));
    for (const Range range : EvenShares(shape[2], static_cast<int>(CeilDiv(shape[2], queries)))) {
      Box box = Box::Whole(shape);
      box.offset[2] = range.begin;
      box.shape[2] = range.size();
      blocks_.push_back({range,
                         {device, call.dropout_rate, call.stream.Key(call.pass),
                          call.stream.GlobalPart(call.pass.batch, shape, box)}});
    }
  }

  at::Tensor Forward() const {
    Tensors results;
    for (const QueryBlock& block : blocks_) {
      results.push_back(Attend(PartsOf(inputs_, block), block));
    }
    return at::cat(results, 2);
  }

  Tensors Backward(const at::Tensor& gradient) const {
    Tensors sums(inputs_.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      if (needs_gradient_[i]) sums[i] = at::zeros_like(inputs_[i], at::kFloat);
    }
    for (const QueryBlock& block : blocks_) {
      const at::AutoGradMode mode(true);
      Tensors parts = PartsOf(inputs_, block);
      Tensors leaves;
      for (size_t i = 0; i < parts.size(); ++i) {
        if (needs_gradient_[i]) leaves.push_back(parts[i] = parts[i].detach().requires_grad_());
      }
      const Tensors found =
          torch::autograd::grad({Attend(parts, block)}, leaves,
                                {gradient.narrow(2, block.range.begin, block.range.size())});
      auto next = found.begin();
      for (const at::Tensor& sum : PartsOf(sums, block)) {
        if (sum.defined()) sum.add_(*next++);
      }
    }
    return sums;
  }

 private:
  struct QueryBlock {
    Range range;
    DropoutMask dropout;
  };

  // Takes a query, a key, a value and a mask, any of which may be undefined.
  static Tensors PartsOf(Tensors all, const QueryBlock& block) {
    for (const int i : {0, 3}) {
      if (all[i].defined() && all[i].dim() > 1 && all[i].size(-2) > 1) {
        all[i] = all[i].narrow(-2, block.range.begin, block.range.size());
      }
    }
    return all;
  }

  at::Tensor Attend(const Tensors& parts, const QueryBlock& block) const {
    const at::Tensor weights =
        AttentionWeights(parts[0], parts[1], parts[3], causal_, scale_, block.range.begin);
    if (block.dropout.rate == 0) return weights.matmul(parts[2]);
    return ApplyLinearMap(weights, block.dropout, block.dropout).matmul(parts[2]);
  }

  bool causal_;
  double scale_;
  Tensors inputs_;
  std::vector<bool> needs_gradient_;
  std::vector<QueryBlock> blocks_;
};

class AttentionKernel {
 public:
  explicit AttentionKernel(const Binding& binding)
      : device_(binding.context.device()), stream_(binding, binding.value("query")) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& query, const at::Tensor& key,
                        const at::Tensor& value, const std::optional<at::Tensor>& mask,
                        double dropout_rate, bool causal, std::optional<double> scale) const {
    const AttentionCall call = {pass,
                                stream_,
                                query,
                                key,
                                value,
                                mask.value_or(at::Tensor()),
                                pass.training ? dropout_rate : 0,
                                causal,
                                scale.value_or(1 / std::sqrt(query.size(-1)))};
    if (call.dropout_rate == 0 && !(causal && mask)) return LibraryAttention(device_, call);
    const at::Tensor weights = AttentionWeights(query, key, call.mask, causal, call.scale);
    if (call.dropout_rate == 0) return weights.matmul(value);
    const DropoutMask dropout = {device_, dropout_rate, stream_.Key(pass),
                                 stream_.GlobalPart(pass.batch, weights.sizes())};
    return ApplyLinearMap(weights, dropout, dropout).matmul(value);
  }

 private:
  const Device& device_;
  const RandomStream stream_;
};

// Chooses for each call a way that never holds all weights.
class FusedAttentionKernel {
 public:
  explicit FusedAttentionKernel(const Binding& binding)
      : device_(binding.context.device()),
        stream_(ops::ArgumentOf(binding.node(), "query_tokens").has_value()
                    ? RandomStream(binding, binding.value("query")).WithRowsIn(0)
                    : RandomStream(binding, binding.value("query"))) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& query, const at::Tensor& key,
                        const at::Tensor& value, const std::optional<at::Tensor>& mask,
                        double dropout_rate, bool causal, std::optional<double> scale,
                        const std::optional<at::Tensor>& query_tokens,
                        std::optional<int64_t> query_length,
                        const std::optional<at::Tensor>& key_tokens,
                        std::optional<int64_t> key_length) const {
    const AttentionCall call = {
        pass,
        stream_,
        query,
        key,
        value,
        mask.value_or(at::Tensor()),
        pass.training ? dropout_rate : 0,
        causal,
        scale.value_or(1 / std::sqrt(query.size(-1))),
        query_tokens ? pass.batch.tensor_rows() : query.size(0),
        {query_tokens.value_or(at::Tensor()), query_length.value_or(query.size(2))},
        {key_tokens.value_or(at::Tensor()), key_length.value_or(key.size(2))}};
    CheckShapes(call);
    // Our kernel computes in float32, so LibTorch's is faster on 16 bits where it applies as it is.
    const bool suits_library = Has16Bits(query.scalar_type()) && call.dropout_rate == 0 &&
                               !query_tokens && !key_tokens && !(causal && mask) &&
                               key.size(1) == query.size(1);
    const bool suits_host = query.is_cpu() && !NeedsGradient(call.mask) && call.dropout_rate < 1 &&
                            query.numel() > 0 && value.numel() > 0;
    return suits_host && !suits_library ? HostAttention(call) : WithPadding(call);
  }

 private:
  // The kernels trust these sizes, and a Program may come from the user.
  static void CheckShapes(const AttentionCall& call) {
    const auto has_shape = [&](const at::Tensor& x, const AttentionCall::Side& side,
                               int64_t heads) {
      const bool is_packed = side.tokens.defined();
      return x.dim() == 4 &&
             x.sizes().slice(0, 3).equals(
                 {is_packed ? 1 : call.rows, heads, is_packed ? side.tokens.numel() : side.length});
    };
    const int64_t key_heads = call.key.size(1);
    TORCH_CHECK(has_shape(call.query, call.queries, call.query.size(1)) &&
                    has_shape(call.key, call.keys, key_heads) &&
                    has_shape(call.value, call.keys, key_heads) &&
                    call.key.size(3) == call.query.size(3) &&
                    call.query.size(1) % std::max<int64_t>(1, key_heads) == 0,
                "the shapes of its queries, keys and values do not fit together");
  }

  at::Tensor WithPadding(AttentionCall call) const {
    const auto packing = [&](const at::Tensor& x, const AttentionCall::Side& side) {
      return TokenPacking{side.tokens, {1, call.rows, x.size(1), side.length, x.size(3)}};
    };
    const int64_t group = call.query.size(1) / std::max<int64_t>(1, call.key.size(1));
    const auto pad = [&](at::Tensor& x, const AttentionCall::Side& side, int64_t repeats) {
      if (side.tokens.defined()) x = packing(x, side).Unpack(x).squeeze(0);
      if (repeats > 1) x = x.unsqueeze(2).expand({-1, -1, repeats, -1, -1}).flatten(1, 2);
    };
    pad(call.query, call.queries, 1);
    pad(call.key, call.keys, group);
    pad(call.value, call.keys, group);
    at::Tensor result = Attend(call);
    return call.queries.tokens.defined() ? packing(result, call.queries).Pack(result).squeeze(0)
                                         : std::move(result);
  }

  at::Tensor Attend(AttentionCall call) const {
    // On a CPU, LibTorch differentiates a mask only by holding all weights.
    const bool needs_blocks =
        call.dropout_rate > 0 || (call.query.is_cpu() && NeedsGradient(call.mask));
    if (needs_blocks && Product(call.WeightsShape()) > 0) {
      BlockwiseAttention blocks(device_, call);
      at::Tensor result = blocks.Forward();
      return WithGradient({call.query, call.key, call.value, call.mask}, {std::move(result)},
                          [blocks = std::move(blocks)](const Tensors& gradients) {
                            return blocks.Backward(gradients[0]);
                          })[0];
    }
    if (call.causal && call.mask.defined()) {
      call.mask = WithCausalMask(call.mask, call.queries.length, call.keys.length);
      call.causal = false;
    }
    return LibraryAttention(device_, call);
  }

  const Device& device_;
  const RandomStream stream_;
};

}  // namespace

at::Tensor WithCausalMask(const at::Tensor& mask, int64_t queries, int64_t keys) {
  const at::Tensor earlier = mask.new_ones({queries, keys}, at::kBool).tril();
  return mask.scalar_type() == at::kBool ? mask.logical_and(earlier)
                                         : at::where(earlier, mask, -INFINITY);
}

void AddAttentionKernels(KernelRegistry& kernels) {
  kernels.Add<AttentionKernel>("gradmesh.attention");
  kernels.Add<FusedAttentionKernel>("lowered.attention");
}

}  // namespace gradmesh::rank
