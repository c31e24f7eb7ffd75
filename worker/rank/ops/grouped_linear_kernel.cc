// Implements the grouped product of a mixture of experts, in which each entry is multiplied by the
// weight of its own expert.

#include <numeric>

#include "ATen/TensorOperators.h"
#include "ATen/ops/addmm.h"
#include "ATen/ops/mm.h"
#include "common/base/status.h"
#include "torch/csrc/autograd/custom_function.h"
#include "worker/rank/ops/kernel_registry.h"

namespace gradmesh::rank {
namespace {

// Orders the entries by expert. One expert's entries keep their order, so sums over them repeat bit
// for bit. The entries that have no expert form one more group, the last.
struct ExpertGroups : torch::CustomClassHolder {
  ExpertGroups(const Device& device, std::span<const int64_t> ids, int64_t experts)
      : starts(experts + 2) {
    const auto group_of = [&](int64_t id) { return id >= 0 && id < experts ? id : experts; };
    for (const int64_t id : ids) ++starts[group_of(id) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int64_t> next = starts;
    std::vector<int64_t> entries(ids.size());
    std::vector<int64_t> places(ids.size());
    for (int64_t entry = 0; entry < std::ssize(ids); ++entry) {
      places[entry] = next[group_of(ids[entry])]++;
      entries[places[entry]] = entry;
    }
    entry_at = device.Upload(std::move(entries));
    place_of = device.Upload(std::move(places));
  }

  int64_t experts() const { return std::ssize(starts) - 2; }

  // Returns a matrix of the vectors along the last dimension of `x`, sorted by expert.
  at::Tensor Sorted(const at::Tensor& x) const {
    return x.reshape({starts.back(), x.size(-1)}).index_select(0, entry_at);
  }

  at::Tensor Group(const at::Tensor& sorted, int64_t expert) const {
    return sorted.slice(0, starts[expert], starts[expert + 1]);
  }

  // Multiplies each group by its [in, out] matrix, and returns the entries in their first order.
  at::Tensor Multiply(const at::Tensor& sorted, const at::Tensor& matrices,
                      const std::optional<at::Tensor>& bias) const {
    const at::Tensor products = sorted.new_empty({sorted.size(0), matrices.size(2)});
    for (int64_t expert = 0; expert < experts(); ++expert) {
      at::Tensor out = Group(products, expert);
      if (out.size(0) == 0) continue;
      if (bias) {
        at::addmm_out(out, (*bias)[expert], Group(sorted, expert), matrices[expert]);
      } else {
        at::mm_out(out, Group(sorted, expert), matrices[expert]);
      }
    }
    Group(products, experts()).zero_();
    return products.index_select(0, place_of);
  }

  std::vector<int64_t> starts;
  at::Tensor entry_at;
  at::Tensor place_of;
};

// The backward pass is written out, so that each expert's gradient goes straight into its slice of
// one tensor, and no sorted copy of the input stays alive.
struct GroupedProduct : torch::autograd::Function<GroupedProduct> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const c10::intrusive_ptr<ExpertGroups>& groups, bool transposed) {
    context->save_for_backward({x, weight});
    context->saved_data["groups"] = c10::IValue::make_capsule(groups);
    context->saved_data["transposed"] = transposed;
    context->saved_data["has_bias"] = bias.has_value();
    return groups->Multiply(groups->Sorted(x), transposed ? weight.mT() : weight, bias);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto capsule = context->saved_data["groups"].toCapsule();
    const auto& groups = static_cast<const ExpertGroups&>(*capsule);
    const bool transposed = context->saved_data["transposed"].toBool();
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& weight = saved[1];
    const at::Tensor gradient = groups.Sorted(gradients[0]);

    torch::autograd::variable_list found(5);
    if (context->needs_input_grad(0)) {
      found[0] = groups.Multiply(gradient, transposed ? weight : weight.mT(), {}).view(x.sizes());
    }
    // A product or a sum over no entries is zero, which is the gradient of an unused expert.
    if (context->needs_input_grad(1)) {
      const at::Tensor sorted = groups.Sorted(x);
      const at::Tensor& left = transposed ? gradient : sorted;
      const at::Tensor& right = transposed ? sorted : gradient;
      found[1] = weight.new_empty(weight.sizes());
      for (int64_t expert = 0; expert < groups.experts(); ++expert) {
        at::Tensor out = found[1][expert];
        at::mm_out(out, groups.Group(left, expert).t(), groups.Group(right, expert));
      }
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      found[2] = gradient.new_empty({groups.experts(), gradient.size(1)});
      for (int64_t expert = 0; expert < groups.experts(); ++expert) {
        found[2][expert].copy_(groups.Group(gradient, expert).sum(0));
      }
    }
    return found;
  }
};

class GroupedLinearKernel {
 public:
  explicit GroupedLinearKernel(const Binding& binding) : context_(binding.context) {}

  absl::StatusOr<at::Tensor> operator()(Pass& /*pass*/, const at::Tensor& x,
                                        const at::Tensor& weight,
                                        const std::optional<at::Tensor>& bias,
                                        const at::Tensor& expert, bool transposed) const {
    if (weight.dim() != 3 || x.dim() == 0 || expert.sizes() != x.sizes().slice(0, x.dim() - 1)) {
      return BadInput("it needs a weight of three dimensions, and one expert for each vector of x");
    }
    // The host launches one product for each group, so it must know the groups' sizes.
    GM_ASSIGN_OR_RETURN(const at::Tensor ids, context_.ToHost(expert.to(at::kLong).contiguous()));
    const auto groups = c10::make_intrusive<ExpertGroups>(
        context_.device(), std::span<const int64_t>(DataOf<int64_t>(ids), ids.numel()),
        weight.size(0));
    const at::Tensor y = GroupedProduct::apply(x, weight, bias, groups, transposed);
    std::vector<int64_t> shape = x.sizes().vec();
    shape.back() = y.size(1);
    return y.view(shape);
  }

 private:
  const RankContext& context_;
};

}  // namespace

void AddGroupedLinearKernel(KernelRegistry& kernels) {
  kernels.Add<GroupedLinearKernel>("gradmesh.grouped_linear");
}

}  // namespace gradmesh::rank
