// Scaled dot-product attention for the CPU, with masks, dropout, grouped keys and packed rows. It
// holds the scores of only a few queries at a time, and its backward pass computes them again. A
// row's results depend neither on the other rows nor on the number of threads.
#ifndef GRADMESH_WORKER_KERNELS_CPU_ATTENTION_H_
#define GRADMESH_WORKER_KERNELS_CPU_ATTENTION_H_

#include <array>
#include <cstdint>
#include <vector>

#include "common/base/box.h"

namespace gradmesh::kernels {

struct Attention {
  // Describes a tensor of [rows, heads, entries, size], whose last dimension is contiguous. Packed
  // rows follow each other along the entries, and have a row stride of 0.
  struct Heads {
    float* At(int64_t row, int64_t head, int64_t entry) const {
      return data + row * row_stride + head * head_stride + entry * entry_stride;
    }

    float* data = nullptr;
    int64_t row_stride = 0;
    int64_t head_stride = 0;
    int64_t entry_stride = 0;
  };

  // Describes the queries or the keys.
  struct Side {
    int64_t PositionOf(int64_t row, int64_t entry) const {
      return tokens == nullptr ? entry : tokens[entry] - row * length;
    }

    int64_t heads = 0;
    // A padded row has this many positions.
    int64_t length = 0;
    // Each row has a range of entries.
    std::vector<Range> entries;
    // If the rows are packed, each entry has the number row * length + position, and these ascend.
    const int64_t* tokens = nullptr;
  };

  // The keys' heads divide the queries' into groups of equal size.
  Side queries;
  Side keys;
  int64_t size = 0;
  int64_t value_size = 0;
  Heads query;
  Heads key;
  Heads value;
  float scale = 1;
  bool is_causal = false;

  // At most one of these two masks is set. The first is true where a query may see a key, and the
  // second is added to the scores. The strides are for the row, the head and the two positions.
  const bool* allowed = nullptr;
  const float* bias = nullptr;
  std::array<int64_t, 4> mask_strides = {};

  float dropout_rate = 0;
  uint64_t dropout_key = 0;
  // With dropout, each head of each row has the global position of its first weight.
  std::vector<int64_t> first_weights;
};

struct AttentionGradients {
  Attention::Heads result;
  // The backward pass overwrites these three.
  Attention::Heads query;
  Attention::Heads key;
  Attention::Heads value;
};

// A query that may see no key gets zeros.
void AttentionForward(const Attention& attention, const Attention::Heads& result);
void AttentionBackward(const Attention& attention, const AttentionGradients& gradients);

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_ATTENTION_H_
