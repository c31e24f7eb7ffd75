#ifndef GRADMESH_WORKER_RANK_OPS_ATTENTION_CALL_H_
#define GRADMESH_WORKER_RANK_OPS_ATTENTION_CALL_H_

#include <cstdint>
#include <optional>

#include <vector>
#include "ATen/core/Tensor.h"
#include "worker/rank/ops/random_stream.h"

namespace gradmesh::rank {

// The arguments of one attention. Queries, keys and values are [B, heads, positions, size], or
// [1, heads, tokens, size] if they are packed. The keys may have fewer heads than the queries.
struct AttentionCall {
  // Describes the queries, or the keys and values.
  struct Side {
    // This is undefined unless the side is packed.
    at::Tensor tokens;
    int64_t length = 0;
  };

  // Returns the shape that the weights would have with all padding.
  std::vector<int64_t> WeightsShape() const {
    return {rows, query.size(1), queries.length, keys.length};
  }

  const Pass& pass;
  const RandomStream& stream;
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  // The mask may be undefined, and is never packed.
  at::Tensor mask;
  double dropout_rate = 0;
  bool causal = false;
  double scale = 1;
  int64_t rows = 0;
  Side queries;
  Side keys;
};

// Returns a mask, of booleans or a bias, that also hides from each query the keys after it.
at::Tensor WithCausalMask(const at::Tensor& mask, int64_t queries, int64_t keys);

// Runs an attention on our CPU kernel, under autograd. The mask gets no gradient.
at::Tensor HostAttention(const AttentionCall& call);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_ATTENTION_CALL_H_
