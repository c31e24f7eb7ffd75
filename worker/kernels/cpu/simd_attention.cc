// Implements attention.h. Each thread takes one head of keys of one row at a time.
#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "worker/kernels/cpu/attention.h"
#include "worker/kernels/cpu/parallel.h"
#include "worker/kernels/cpu/product.h"
#include "worker/kernels/random_values.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/simd_attention.cc"
#include "hwy/foreach_target.h"
// These two headers must follow foreach_target.h.
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradmesh::kernels::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/floats.inc"
#include "worker/kernels/cpu/functions.inc"

constexpr int64_t kBlockQueries = 48;

// Works on the queries that share one head of keys, a block at a time.
class HeadGroup {
 public:
  HeadGroup(const Attention& attention, int64_t task, bool has_backward)
      : attention_(attention),
        row_(task / attention.keys.heads),
        key_head_(task % attention.keys.heads),
        keys_(attention.keys.entries[row_]),
        count_(keys_.size()),
        stride_(CeilDiv(count_, kLanes) * kLanes) {
    const int64_t sizes = attention.size + attention.value_size;
    float* next =
        ThreadBuffer((has_backward ? 3 : 2) * sizes * stride_ + (3 * kBlockQueries + 1) * stride_);
    const auto take = [&](int64_t floats) { return std::exchange(next, next + floats * stride_); };
    bias_ = take(kBlockQueries);
    weights_ = take(kBlockQueries);
    of_weights_ = take(kBlockQueries);
    factors_ = take(1);
    key_ = take(attention.size);
    value_ = take(attention.value_size);
    transposed_key_ = take(attention.size);
    transposed_value_ = take(attention.value_size);
    if (has_backward) {
      of_key_ = take(attention.size);
      of_value_ = take(attention.value_size);
    }
    has_gaps_ = count_ > 0 && KeyPosition(count_ - 1) - KeyPosition(0) >= count_;
    CopyTransposed(attention.key, attention.size, transposed_key_);
  }

  void Forward(const Attention::Heads& result) {
    CopyRows(attention_.value, attention_.value_size, value_);
    ForEachBlock([&](int64_t head, Range queries) {
      for (int64_t i = 0; i < queries.size() && attention_.dropout_rate > 0; ++i) {
        DrawFactors(head, queries.begin + i);
        float* const weights = weights_ + i * stride_;
        ForEachVector(seen_.size(), [&](int64_t at, auto lanes) {
          lanes.Store(lanes.Load(weights + at) * lanes.Load(factors_ + at), weights + at);
        });
      }
      MultiplyByKeys(weights_, value_, attention_.value_size, result, head, queries);
    });
  }

  void Backward(const AttentionGradients& gradients) {
    const int64_t size = attention_.size;
    const int64_t value_size = attention_.value_size;
    CopyRows(attention_.key, size, key_);
    CopyTransposed(attention_.value, value_size, transposed_value_);
    std::fill_n(of_key_, (size + value_size) * stride_, 0);
    ForEachBlock([&](int64_t head, Range queries) {
      Scores(gradients.result, value_size, transposed_value_, head, queries, of_weights_);
      for (int64_t i = 0; i < queries.size(); ++i) BackwardSoftmax(head, queries.begin + i, i);
      MultiplyByKeys(of_weights_, key_, size, gradients.query, head, queries);
      AddToKeys(of_weights_, attention_.query, size, head, queries, of_key_);
      AddToKeys(weights_, gradients.result, value_size, head, queries, of_value_);
    });
    for (int64_t k = 0; k < count_; ++k) {
      std::copy_n(of_key_ + k * size, size, gradients.key.At(row_, key_head_, keys_.begin + k));
      std::copy_n(of_value_ + k * value_size, value_size,
                  gradients.value.At(row_, key_head_, keys_.begin + k));
    }
  }

 private:
  int64_t KeyPosition(int64_t k) const { return attention_.keys.PositionOf(row_, keys_.begin + k); }

  void CopyRows(const Attention::Heads& from, int64_t size, float* to) const {
    for (int64_t k = 0; k < count_; ++k) {
      std::copy_n(from.At(row_, key_head_, keys_.begin + k), size, to + k * size);
    }
  }

  void CopyTransposed(const Attention::Heads& from, int64_t size, float* to) const {
    Transpose(from.At(row_, key_head_, keys_.begin), count_, size, from.entry_stride,
              [&](int64_t column) { return to + column * stride_; });
  }

  // Calls visit(head, queries) with the softmax weights of those queries in `weights_`.
  template <typename Visit>
  void ForEachBlock(Visit visit) {
    const int64_t group = attention_.queries.heads / attention_.keys.heads;
    const Range all = attention_.queries.entries[row_];
    for (int64_t first = all.begin; first < all.end; first += kBlockQueries) {
      const Range queries = {first, std::min(first + kBlockQueries, all.end)};
      for (int64_t member = 0; member < group; ++member) {
        const int64_t head = key_head_ * group + member;
        if (member == 0 || attention_.mask_strides[1] != 0) FindBias(head, queries);
        Scores(attention_.query, attention_.size, transposed_key_, head, queries, weights_);
        for (int64_t i = 0; i < queries.size() && seen_.size() > 0; ++i) Softmax(i);
        visit(head, queries);
      }
    }
  }

  // Writes term(position) for each of the keys `keys`. Without gaps the compiler vectorizes it.
  template <typename Term>
  HWY_INLINE void ForEachKey(Range keys, float* to, Term term) const {
    if (has_gaps_) {
      for (int64_t k = keys.begin; k < keys.end; ++k) *to++ = term(KeyPosition(k));
    } else if (keys.size() > 0) {
      const int64_t first = KeyPosition(keys.begin);
      const int64_t count = keys.size();
      for (int64_t k = 0; k < count; ++k) to[k] = term(first + k);
    }
  }

  // Turns both kinds of mask into what they add to the scores, and finds the keys that are seen.
  void FindBias(int64_t head, Range queries) {
    const auto [by_row, by_head, by_query, by_key] = attention_.mask_strides;
    seen_ = {count_, 0};
    for (int64_t i = 0; i < queries.size(); ++i) {
      const int64_t query = attention_.queries.PositionOf(row_, queries.begin + i);
      const int64_t start = row_ * by_row + head * by_head + query * by_query;
      float* const bias = bias_ + i * stride_;
      if (attention_.allowed != nullptr) {
        const auto* allowed = reinterpret_cast<const uint8_t*>(attention_.allowed + start);
        ForEachKey({0, count_}, bias,
                   [=](int64_t key) { return allowed[key * by_key] != 0 ? 0.0f : -INFINITY; });
      } else if (const float* given = attention_.bias) {
        ForEachKey({0, count_}, bias, [=](int64_t key) { return given[start + key * by_key]; });
      } else {
        std::fill_n(bias, count_, 0);
      }
      int64_t end = count_;
      while (attention_.is_causal && end > 0 && KeyPosition(end - 1) > query) {
        bias[--end] = -INFINITY;
      }
      while (end > seen_.end && bias[end - 1] == -INFINITY) --end;
      int64_t begin = 0;
      while (begin < seen_.begin && bias[begin] == -INFINITY) ++begin;
      seen_ = {begin, std::max(end, seen_.end)};
    }
    if (seen_.size() < 0) seen_ = {};
  }

  // Multiplies vectors of the queries by those of the keys that are seen.
  void Scores(const Attention::Heads& left, int64_t size, const float* transposed, int64_t head,
              Range queries, float* scores) const {
    Multiply({.rows = queries.size(),
              .columns = seen_.size(),
              .depth = size,
              .a_row_stride = left.entry_stride,
              .b_stride = stride_,
              .c = scores,
              .c_stride = stride_},
             left.At(row_, head, queries.begin), transposed + seen_.begin);
  }

  void MultiplyByKeys(const float* weights, const float* vectors, int64_t size,
                      const Attention::Heads& to, int64_t head, Range queries) const {
    Multiply({.rows = queries.size(),
              .columns = size,
              .depth = seen_.size(),
              .a_row_stride = stride_,
              .b_stride = size,
              .c = to.At(row_, head, queries.begin),
              .c_stride = to.entry_stride},
             weights, vectors + seen_.begin * size);
  }

  void AddToKeys(const float* weights, const Attention::Heads& vectors, int64_t size, int64_t head,
                 Range queries, float* sums) const {
    float* const seen = sums + seen_.begin * size;
    Multiply({.rows = seen_.size(),
              .columns = size,
              .depth = queries.size(),
              .a_row_stride = 1,
              .a_depth_stride = stride_,
              .b_stride = vectors.entry_stride,
              .c = seen,
              .c_stride = size,
              .start = seen,
              .start_stride = size},
             weights, vectors.At(row_, head, queries.begin));
  }

  void Softmax(int64_t i) const {
    float* const scores = weights_ + i * stride_;
    const float* const bias = bias_ + i * stride_ + seen_.begin;
    ForEachVector(seen_.size(), [&](int64_t at, auto lanes) {
      lanes.Store(lanes.Load(scores + at) * attention_.scale + lanes.Load(bias + at), scores + at);
    });
    const float largest = LargestOf(scores, seen_.size());
    const float sum =
        Exponentiate(scores, seen_.size(), largest == -INFINITY ? 0 : largest, scores);
    const float factor = sum == 0 ? 0 : 1 / sum;
    ForEachVector(seen_.size(), [&](int64_t at, auto lanes) {
      lanes.Store(lanes.Load(scores + at) * factor, scores + at);
    });
  }

  void DrawFactors(int64_t head, int64_t query) const {
    const float rate = attention_.dropout_rate;
    const uint64_t key = attention_.dropout_key;
    const int64_t first = attention_.first_weights[row_ * attention_.queries.heads + head] +
                          attention_.queries.PositionOf(row_, query) * attention_.keys.length;
    ForEachKey(seen_, factors_,
               [=](int64_t position) { return DropoutFactor(rate, key, first + position); });
  }

  // Turns the gradients of one query's weights into those of its scores, and drops weights.
  void BackwardSoftmax(int64_t head, int64_t query, int64_t i) const {
    float* const weights = weights_ + i * stride_;
    float* const gradients = of_weights_ + i * stride_;
    const bool drops = attention_.dropout_rate > 0;
    if (drops) DrawFactors(head, query);
    Floats products = 0.0f;
    ForEachVector(seen_.size(), [&](int64_t at, auto lanes) {
      const Floats factor = drops ? lanes.Load(factors_ + at) : 1.0f;
      products =
          MultiplyAdd(lanes.Load(weights + at), lanes.Load(gradients + at) * factor, products);
    });
    const auto mean = static_cast<float>(SumOfLanes(products));
    ForEachVector(seen_.size(), [&](int64_t at, auto lanes) {
      const Floats factor = drops ? lanes.Load(factors_ + at) : 1.0f;
      const Floats weight = lanes.Load(weights + at);
      lanes.Store((lanes.Load(gradients + at) * factor - mean) * weight * attention_.scale,
                  gradients + at);
      lanes.Store(weight * factor, weights + at);
    });
  }

  const Attention& attention_;
  const int64_t row_;
  const int64_t key_head_;
  const Range keys_;
  const int64_t count_;
  // Each row of the buffers that have a column for each key takes this many floats.
  const int64_t stride_;
  bool has_gaps_;
  // Only these keys are visible to any query of the block. The weights have no columns for others.
  Range seen_;
  float* bias_;
  float* weights_;
  float* of_weights_;
  float* factors_;
  float* key_;
  float* value_;
  float* transposed_key_;
  float* transposed_value_;
  float* of_key_ = nullptr;
  float* of_value_ = nullptr;
};

void ForwardGroup(const Attention& attention, int64_t task, const Attention::Heads& result) {
  HeadGroup(attention, task, /*has_backward=*/false).Forward(result);
}

void BackwardGroup(const Attention& attention, int64_t task, const AttentionGradients& gradients) {
  HeadGroup(attention, task, /*has_backward=*/true).Backward(gradients);
}

}  // namespace
}  // namespace gradmesh::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradmesh::kernels {

HWY_EXPORT(ForwardGroup);
HWY_EXPORT(BackwardGroup);

void AttentionForward(const Attention& attention, const Attention::Heads& result) {
  RunTasks(std::ssize(attention.keys.entries) * attention.keys.heads,
           [&](int64_t task) { HWY_DYNAMIC_DISPATCH(ForwardGroup)(attention, task, result); });
}

void AttentionBackward(const Attention& attention, const AttentionGradients& gradients) {
  RunTasks(std::ssize(attention.keys.entries) * attention.keys.heads,
           [&](int64_t task) { HWY_DYNAMIC_DISPATCH(BackwardGroup)(attention, task, gradients); });
}

}  // namespace gradmesh::kernels
#endif
