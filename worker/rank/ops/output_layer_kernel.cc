// Implements a linear layer together with its cross-entropy.
#include <algorithm>
#include <optional>
#include <utility>

#include <vector>
#include "ATen/TensorOperators.h"
#include "ATen/ops/linear.h"
#include "ATen/ops/mm.h"
#include "common/compiler/rewrites/rewrites.h"
#include "worker/kernels/cpu/row_program.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/labels.h"
#include "worker/rank/ops/manual_gradient.h"

namespace gradmesh::rank {
namespace {

// Computes the losses of a linear layer's logits, and their gradients, for a chunk of tokens at a
// time. It works without autograd.
class ChunkedCrossEntropy {
 public:
  struct Results {
    at::Tensor losses;
    // These are the gradients of x, of the weight and of the bias.
    Tensors gradients = Tensors(3);
  };

  ChunkedCrossEntropy(const Device& device, const Tensors& inputs, bool transposed,
                      const at::Tensor& labels)
      : is_emulated_(Has16Bits(inputs[0].scalar_type()) &&
                     !device.Multiplies(inputs[0].scalar_type())),
        is_transposed_(transposed),
        labels_(labels.reshape({-1, 1})) {
    for (const at::Tensor& input : inputs) {
      inputs_.push_back(Detached(input));
      needs_gradient_.push_back(NeedsGradient(input));
    }
  }

  bool has_gradients() const { return std::ranges::count(needs_gradient_, true) > 0; }

  // `of_losses` is the gradient of the losses. If it is undefined, only they are computed.
  Results Run(const at::Tensor& of_losses) const {
    const at::Tensor x = Computable(inputs_[0]).flatten(0, -2);
    const at::Tensor weight = Computable(is_transposed_ ? inputs_[1] : inputs_[1].t());
    const at::Tensor bias = Computable(inputs_[2]);
    const at::Tensor factors = of_losses.defined() ? of_losses.reshape({-1, 1}) : of_losses;
    Results results = {labels_.new_empty(labels_.sizes(), at::kFloat)};
    Tensors& gradients = results.gradients;
    if (factors.defined() && needs_gradient_[0]) gradients[0] = x.new_empty(x.sizes());
    const int64_t chunks = CeilDiv(x.size(0), TokensInChunk(weight.size(1), weight.size(0)));
    for (int64_t c = 0; c < chunks; ++c) {
      const Range chunk = EvenShare(x.size(0), chunks, c);
      const auto part = [&](const at::Tensor& all) {
        return all.defined() ? all.narrow(0, chunk.begin, chunk.size()) : all;
      };
      const at::Tensor logits = at::linear(part(x), weight, bias);
      Compare(logits, part(labels_), part(factors), part(results.losses));
      if (!factors.defined()) continue;
      if (at::Tensor of_x = part(gradients[0]); of_x.defined()) at::mm_out(of_x, logits, weight);
      if (needs_gradient_[1] && is_transposed_) AddProduct(gradients[1], logits.t(), part(x));
      if (needs_gradient_[1] && !is_transposed_) AddProduct(gradients[1], part(x).t(), logits);
      if (!needs_gradient_[2]) continue;
      const at::Tensor sums = logits.sum(0, /*keepdim=*/false, at::kFloat);
      gradients[2] = gradients[2].defined() ? gradients[2].add_(sums) : sums;
    }
    if (gradients[0].defined()) gradients[0] = gradients[0].view(inputs_[0].sizes());
    return results;
  }

 private:
  at::Tensor Computable(const at::Tensor& x) const {
    return is_emulated_ && x.defined() ? x.to(at::kFloat) : x;
  }

  // Writes the losses. If there are `factors`, it also replaces the logits by their gradients.
  static void Compare(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& factors,
                      const at::Tensor& losses) {
    // A row program holds a class as a float.
    const bool has_type =
        logits.scalar_type() == at::kFloat || logits.scalar_type() == at::kBFloat16;
    if (logits.is_cpu() && has_type && logits.size(1) <= 1 << 24) {
      return CompareOnHost(logits, labels, factors, losses);
    }
    const at::Tensor log_p = logits.log_softmax(1, at::kFloat);
    const at::Tensor own = log_p.gather(1, labels);
    losses.copy_(own.neg());
    if (factors.defined()) {
      logits.copy_(log_p.exp_().scatter_(1, labels, own.expm1()).mul_(factors));
    }
  }

  // A row program reads each token's logits from memory once, and needs no copy of the chunk.
  static void CompareOnHost(const at::Tensor& logits, const at::Tensor& labels,
                            const at::Tensor& factors, const at::Tensor& losses) {
    using kernels::RowProgram;
    const int64_t classes = logits.size(1);
    const RowProgram program = {
        .registers = {{classes}, {1}, {1}},
        .input_count = 2,
        .instructions =
            {{.op = RowProgram::Op::kCrossEntropy, .result = 2, .a = 0, .b = 1, .depth = classes}},
        .outputs = {2}};
    const at::Tensor numbers = labels.to(at::kFloat).contiguous();
    const at::Tensor seeds = factors.defined() ? factors.contiguous() : factors;
    kernels::RunRowProgram(
        program, {.items = logits.size(0),
                  .inputs = {{logits.data_ptr(), seeds.defined() ? logits.data_ptr() : nullptr,
                              logits.scalar_type() == at::kBFloat16},
                             {numbers.data_ptr()}},
                  .outputs = {{losses.data_ptr(), DataOf<float>(seeds)}}});
  }

  // Several chunks are summed in float32, whatever the type of the product.
  static void AddProduct(at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
    if (!sum.defined()) {
      sum = a.mm(b);
    } else if (a.scalar_type() == at::kFloat) {
      sum.addmm_(a, b);
    } else {
      sum = sum.to(at::kFloat).add_(a.mm(b));
    }
  }

  bool is_emulated_;
  bool is_transposed_;
  at::Tensor labels_;
  Tensors inputs_;
  std::vector<bool> needs_gradient_;
};

class LinearCrossentropyKernel {
 public:
  explicit LinearCrossentropyKernel(const Binding& binding) : device_(binding.context.device()) {}

  absl::StatusOr<at::Tensor> operator()(Pass& pass, const at::Tensor& x, const at::Tensor& weight,
                                        const std::optional<at::Tensor>& bias, bool transposed,
                                        const at::Tensor& label, int64_t objective,
                                        const std::optional<at::Tensor>& sample_weight) const {
    TORCH_CHECK(label.numel() * x.size(-1) == x.numel(), "it needs one label for each vector");
    GM_RETURN_IF_ERROR(CheckLabels(label, weight.size(transposed ? 0 : 1)));
    const Tensors inputs = {x, weight, bias.value_or(at::Tensor())};
    const ChunkedCrossEntropy loss(device_, inputs, transposed, label);
    // Gradients that are computed with the losses save computing the logits a second time.
    const bool is_seeded = objective >= 0 && loss.has_gradients();
    ChunkedCrossEntropy::Results results =
        loss.Run(is_seeded ? pass.LossGradient(objective, label.sizes(),
                                               sample_weight.value_or(at::Tensor()))
                           : at::Tensor());
    return WithGradient(
        inputs, {results.losses.view(label.sizes())},
        is_seeded ? Known(std::move(results.gradients)) : [loss](const Tensors& gradients) {
          return loss.Run(gradients[0]).gradients;
        })[0];
  }

 private:
  const Device& device_;
};

}  // namespace

void AddOutputLayerKernel(KernelRegistry& kernels) {
  kernels.Add<LinearCrossentropyKernel>("lowered.linear_crossentropy");
}

}  // namespace gradmesh::rank
