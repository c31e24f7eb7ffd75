#include "worker/rank/ops/manual_gradient.h"

#include <utility>

#include "torch/csrc/autograd/custom_function.h"

namespace gradmesh::rank {
namespace {

struct ManualCall : torch::CustomClassHolder {
  Tensors results;
  BackwardPass backward;
  // Autograd knows only the inputs at these positions.
  std::vector<size_t> differentiated;
};

struct ManualGradient : torch::autograd::Function<ManualGradient> {
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList /*inputs*/,
                         const c10::intrusive_ptr<ManualCall>& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    context->set_materialize_grads(call->results.size() == 1);
    return std::exchange(call->results, {});
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto capsule = context->saved_data["call"].toCapsule();
    auto& call = static_cast<ManualCall&>(*capsule);
    Tensors all = std::exchange(call.backward, {})(gradients);
    Tensors found;
    found.reserve(call.differentiated.size() + 1);
    for (const size_t input : call.differentiated) found.push_back(std::move(all[input]));
    found.emplace_back();
    return found;
  }
};

}  // namespace

Tensors WithGradient(const Tensors& inputs, Tensors results, BackwardPass backward) {
  const auto call = c10::make_intrusive<ManualCall>();
  Tensors sources;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!NeedsGradient(inputs[i])) continue;
    call->differentiated.push_back(i);
    sources.push_back(inputs[i]);
  }
  if (sources.empty()) return results;
  call->results = std::move(results);
  call->backward = std::move(backward);
  return ManualGradient::apply(at::TensorList(sources), call);
}

BackwardPass Known(Tensors gradients) {
  return
      [known = std::move(gradients)](const Tensors& /*seeds*/) mutable { return std::move(known); };
}

bool NeedsGradient(const at::Tensor& tensor) {
  return at::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad();
}

}  // namespace gradmesh::rank
