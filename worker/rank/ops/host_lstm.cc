#include "worker/rank/ops/host_lstm.h"

#include "torch/csrc/autograd/custom_function.h"
#include "worker/kernels/cpu/lstm.h"
#include "worker/rank/device/device.h"

namespace gradmesh::rank {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

kernels::Lstm ViewOf(const at::Tensor& mask, const at::Tensor& hidden, const at::Tensor& cells,
                     const at::Tensor& gates) {
  return {.steps = hidden.size(0) - 1,
          .rows = hidden.size(1),
          .units = hidden.size(2),
          .mask = DataOf<bool>(mask),
          .hidden = DataOf<float>(hidden),
          .cells = DataOf<float>(cells),
          .gates = DataOf<float>(gates)};
}

// The tensors of this autograd function are contiguous, and have the time steps first.
struct LstmFunction : torch::autograd::Function<LstmFunction> {
  static variable_list forward(AutogradContext* context, const at::Tensor& x,
                               const at::Tensor& kernel, const at::Tensor& recurrent,
                               const at::Tensor& bias, const at::Tensor& first_hidden,
                               const at::Tensor& first_cell, const std::optional<at::Tensor>& given,
                               bool has_backward) {
    const at::Tensor mask = given.value_or(at::Tensor());
    const int64_t steps = x.size(0);
    const int64_t units = recurrent.size(0);
    const at::Tensor hidden = x.new_empty({steps + 1, x.size(1), units});
    const at::Tensor cells = x.new_empty(hidden.sizes());
    const at::Tensor gates =
        has_backward ? x.new_empty({steps, x.size(1), 4 * units}) : at::Tensor();
    hidden[0].copy_(first_hidden);
    cells[0].copy_(first_cell);
    kernels::LstmForward(ViewOf(mask, hidden, cells, gates),
                         {x.size(2), DataOf<float>(x), DataOf<float>(kernel),
                          DataOf<float>(recurrent), DataOf<float>(bias)});
    context->save_for_backward({x, kernel, recurrent, mask, hidden, cells, gates});
    return {hidden.narrow(0, 1, steps), hidden[steps].clone(), cells[steps].clone()};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto& [x, kernel, recurrent, mask, hidden, cells, gates] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5], saved[6]);
    const at::Tensor of_outputs = gradients[0].contiguous();
    const at::Tensor of_hidden = gradients[1].clone(at::MemoryFormat::Contiguous);
    const at::Tensor of_cell = gradients[2].clone(at::MemoryFormat::Contiguous);
    kernels::LstmBackward(
        ViewOf(mask, hidden, cells, gates), DataOf<float>(recurrent),
        {DataOf<float>(of_outputs), DataOf<float>(of_hidden), DataOf<float>(of_cell)});

    const at::Tensor of_sums = gates.flatten(0, 1);
    variable_list results = {{}, {}, {}, of_sums.sum(0), of_hidden, of_cell, {}, {}};
    if (context->needs_input_grad(0)) results[0] = of_sums.mm(kernel.t()).view(x.sizes());
    if (context->needs_input_grad(1)) results[1] = x.flatten(0, 1).t().mm(of_sums);
    if (context->needs_input_grad(2)) {
      results[2] = hidden.narrow(0, 0, x.size(0)).flatten(0, 1).t().mm(of_sums);
    }
    return results;
  }
};

}  // namespace

at::Tensor HostLstm(const at::Tensor& x, const at::Tensor& kernel, const at::Tensor& recurrent,
                    const at::Tensor& bias, const std::optional<at::Tensor>& mask,
                    std::vector<at::Tensor>& state) {
  // The kernel trusts these sizes, so they are checked: a Program may come from the user.
  const int64_t units = recurrent.size(0);
  TORCH_CHECK(x.dim() == 3 && kernel.sizes().equals({x.size(2), 4 * units}) &&
                  recurrent.sizes().equals({units, 4 * units}) &&
                  bias.sizes().equals({4 * units}) &&
                  (!mask || mask->sizes().equals({x.size(0), x.size(1)})),
              "the shapes of its input, weights and mask do not fit together");
  const variable_list results =
      LstmFunction::apply(x.transpose(0, 1).contiguous(), kernel.contiguous(),
                          recurrent.contiguous(), bias.contiguous(), state[0], state[1],
                          mask ? std::optional(mask->t().to(at::kBool).contiguous()) : std::nullopt,
                          at::GradMode::is_enabled());
  state = {results[1], results[2]};
  return results[0].transpose(0, 1);
}

}  // namespace gradmesh::rank
