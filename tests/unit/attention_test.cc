// Tests the attention of the CPU.
#include <cmath>
#include <memory>
#include <vector>

#include "tests/unit/differences.h"
#include "tests/unit/simd_targets.h"
#include "worker/kernels/cpu/attention.h"
#include "worker/kernels/random_values.h"

namespace gradmesh::kernels {
namespace {

// Two packed rows of which the first has more queries than a block, and the second has gaps. Two
// heads of queries share each head of keys.
class AttentionProblem {
 public:
  static constexpr int64_t kLength = 53;
  static constexpr int64_t kSize = 5;
  static constexpr int64_t kValueSize = 3;

  AttentionProblem(bool is_causal, bool has_bias, float rate) {
    for (int64_t position = 0; position < kLength; ++position) tokens_.push_back(position);
    for (const int64_t position : {1, 2, 7, 9}) tokens_.push_back(kLength + position);
    const std::vector<Range> entries = {{0, kLength}, {kLength, count()}};
    for (size_t i = 0; i < bias_.size(); ++i) {
      // The query at position 2 may see no key.
      allowed_[i] = RandomBits(5, i) % 3 != 0 && i / kLength % kLength != 2;
      if (!allowed_[i]) bias_[i] = -INFINITY;
    }
    shape_ = {.queries = {4, kLength, entries, tokens_.data()},
              .keys = {2, kLength, entries, tokens_.data()},
              .size = kSize,
              .value_size = kValueSize,
              .scale = 0.7f,
              .is_causal = is_causal,
              .allowed = has_bias ? nullptr : allowed_.get(),
              .bias = has_bias ? bias_.data() : nullptr,
              .mask_strides = {0, kLength * kLength, kLength, 1},
              .dropout_rate = rate,
              .dropout_key = 11};
    for (int64_t head = 0; head < 8; ++head) {
      shape_.first_weights.push_back(100 + head * kLength * kLength);
    }
  }

  void Check() {
    std::vector inputs = {Noise(count() * 4 * kSize, 1), Noise(count() * 2 * kSize, 2),
                          Noise(count() * 2 * kValueSize, 3)};
    Singles seed = Noise(count() * 4 * kValueSize, 4);
    Singles result(seed.size(), NAN);
    std::vector<Singles> gradients = inputs;
    shape_.query = HeadsOf(inputs[0], 4);
    shape_.key = HeadsOf(inputs[1], 2);
    shape_.value = HeadsOf(inputs[2], 2);
    AttentionForward(shape_, HeadsOf(result, 4));
    AttentionBackward(shape_, {HeadsOf(seed, 4), HeadsOf(gradients[0], 4), HeadsOf(gradients[1], 2),
                               HeadsOf(gradients[2], 2)});
    ExpectResultAndGradients([this](const auto& point) { return Plain(point); }, inputs, result,
                             seed, gradients);
  }

 private:
  int64_t count() const { return std::ssize(tokens_); }

  Attention::Heads HeadsOf(Singles& values, int64_t heads) const {
    const int64_t width = std::ssize(values) / count();
    return {values.data(), 0, width / heads, width};
  }

  // Returns the exponential of a score, or 0 if the key is hidden.
  double Power(const std::vector<Doubles>& inputs, int64_t q, int64_t head, int64_t k) const {
    const int64_t at = (head * kLength + tokens_[q] % kLength) * kLength + tokens_[k] % kLength;
    if (tokens_[q] / kLength != tokens_[k] / kLength || !allowed_[at] ||
        (shape_.is_causal && k > q)) {
      return 0;
    }
    double score = 0;
    for (int64_t d = 0; d < kSize; ++d) {
      score += inputs[0][(q * 4 + head) * kSize + d] * inputs[1][(k * 2 + head / 2) * kSize + d];
    }
    return std::exp(score * shape_.scale + (shape_.bias == nullptr ? 0 : bias_[at]));
  }

  Doubles Plain(const std::vector<Doubles>& inputs) const {
    Doubles result(count() * 4 * kValueSize);
    Doubles powers(count());
    for (int64_t i = 0; i < count() * 4; ++i) {
      const int64_t q = i / 4;
      const int64_t head = i % 4;
      for (int64_t k = 0; k < count(); ++k) powers[k] = Power(inputs, q, head, k);
      const double sum = std::accumulate(powers.begin(), powers.end(), 0.0);
      const int64_t first =
          shape_.first_weights[tokens_[q] / kLength * 4 + head] + tokens_[q] % kLength * kLength;
      for (int64_t k = 0; k < count() && sum > 0; ++k) {
        const double weight =
            powers[k] / sum * DropoutFactor(shape_.dropout_rate, 11, first + tokens_[k] % kLength);
        for (int64_t d = 0; d < kValueSize; ++d) {
          result[i * kValueSize + d] += weight * inputs[2][(k * 2 + head / 2) * kValueSize + d];
        }
      }
    }
    return result;
  }

  std::vector<int64_t> tokens_;
  Singles bias_ = Noise(4 * kLength * kLength, 6);
  std::unique_ptr<bool[]> allowed_ = std::make_unique<bool[]>(bias_.size());
  Attention shape_;
};

class Attentions : public OnEachTarget {};
GM_INSTANTIATE_ON_EACH_TARGET(Attentions);

TEST_P(Attentions, AgreeWithThePlainSoftmaxUnderACausalMaskAndDropout) {
  AttentionProblem(/*is_causal=*/true, /*has_bias=*/false, 0.3f).Check();
}

TEST_P(Attentions, AgreeWithThePlainSoftmaxUnderABias) {
  AttentionProblem(/*is_causal=*/false, /*has_bias=*/true, 0).Check();
}

}  // namespace
}  // namespace gradmesh::kernels
