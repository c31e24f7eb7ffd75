// Implements gradmesh.custom_gradient, whose backward pass runs a small graph that the exporter has
// traced from an autograd.Function or from a hook on a gradient.

#include <memory>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "torch/csrc/autograd/custom_function.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/ops/aten.h"
#include "worker/rank/ops/bound_arguments.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/linear_map.h"

namespace gradmesh::rank {
namespace {

// Runs the `backward` graph of a node. The node's Program must have passed VerifyProgram.
class BackwardGraph {
 public:
  explicit BackwardGraph(const Binding& outer) : graph_(outer.node().backward()) {
    const std::vector<Shard*> no_shards(graph_.values_size());
    for (int n = 0; n < graph_.nodes_size(); ++n) {
      const v1::Node& node = graph_.nodes(n);
      BoundArguments arguments(node, outer.context.device().options().device());
      absl::StatusOr<Operator> kernel;
      if (ops::IsAten(node.op())) {
        kernel = BindAten(node, arguments);
      } else {
        kernel = KernelRegistry::Get().Bind({graph_, node, outer.context, no_shards});
      }
      ThrowIfError(Annotate(node.op(), kernel.status()));
      steps_.push_back({&node, std::move(arguments), *std::move(kernel)});
    }
  }

  // Takes the graph's first values, and returns its outputs in order.
  torch::autograd::variable_list Run(Frame frame) const {
    frame.resize(graph_.values_size());
    // No operator that the graph may use reads the batch.
    const Batch no_batch;
    Pass pass = {no_batch};
    torch::jit::Stack stack;
    for (const Step& step : steps_) {
      step.arguments.Load(frame, stack);
      ThrowIfError(step.kernel(pass, stack));
      if (std::ssize(stack) != step.node->results_size()) {
        ThrowIfError(BadInput(step.node->op(), " in a backward graph has ",
                              step.node->results_size(), " results, but gives ", stack.size()));
      }
      for (int i = 0; i < step.node->results_size(); ++i) {
        frame[step.node->results(i)] = std::move(stack[i]);
      }
    }
    torch::autograd::variable_list outputs(graph_.outputs().size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i] = frame[graph_.outputs().at(absl::StrCat(i))].toTensor();
    }
    return outputs;
  }

 private:
  struct Step {
    const v1::Node* node;
    BoundArguments arguments;
    Operator kernel;
  };

  const v1::Graph& graph_;
  std::vector<Step> steps_;
};

struct BackwardCall : torch::CustomClassHolder {
  std::shared_ptr<const BackwardGraph> graph;
  // The forward pass moves these two out, so that autograd alone decides how long they live.
  torch::autograd::variable_list results;
  torch::autograd::variable_list saved;
  std::vector<c10::IValue> sizes;
};

struct CustomGradient : torch::autograd::Function<CustomGradient> {
  static torch::autograd::variable_list forward(torch::autograd::AutogradContext* context,
                                                at::TensorList /*inputs*/,
                                                const c10::intrusive_ptr<BackwardCall>& call) {
    context->save_for_backward(std::exchange(call->saved, {}));
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return std::exchange(call->results, {});
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto capsule = context->saved_data["call"].toCapsule();
    const auto& call = static_cast<const BackwardCall&>(*capsule);
    Frame frame(gradients.begin(), gradients.end());
    for (const at::Tensor& saved : context->get_saved_variables()) frame.emplace_back(saved);
    frame.insert(frame.end(), call.sizes.begin(), call.sizes.end());
    torch::autograd::variable_list found = call.graph->Run(std::move(frame));
    found.emplace_back();
    return found;
  }
};

class CustomGradientKernel {
 public:
  explicit CustomGradientKernel(const Binding& binding)
      : graph_(std::make_shared<BackwardGraph>(binding)), is_global_(binding.node().is_global()) {}

  absl::StatusOr<torch::jit::Stack> operator()(Pass& pass, ListArgument<at::Tensor> results,
                                               ListArgument<at::Tensor> inputs,
                                               ListArgument<at::Tensor> saved,
                                               ListArgument<at::Scalar> sizes,
                                               bool is_linear) const {
    if (is_global_ && !is_linear) {
      return BadInput(
          "a backward pass that is not linear in the gradient cannot run on the global batch, "
          "since each rank has only a term of that gradient");
    }
    const auto call = c10::make_intrusive<BackwardCall>();
    call->graph = graph_;
    for (size_t i = 0; i < results.size(); ++i) call->results.push_back(results[i].detach());
    for (size_t i = 0; i < saved.size(); ++i) call->saved.push_back(saved[i].detach());
    call->sizes = sizes.items.vec();
    torch::autograd::variable_list sources;
    // The gradient of a dummy batch must stay zero, as only a linear backward pass ensures.
    const bool is_muted = pass.batch.is_dummy() && !is_linear;
    for (size_t i = 0; i < inputs.size(); ++i) {
      sources.push_back(is_muted ? Muted(inputs[i]) : inputs[i]);
    }
    const torch::autograd::variable_list outputs =
        CustomGradient::apply(at::TensorList(sources), call);
    return torch::jit::Stack(outputs.begin(), outputs.end());
  }

 private:
  // Returns `x` with a backward pass that gives zeros.
  static at::Tensor Muted(const at::Tensor& x) {
    return ApplyLinearMap(
        x, [](const at::Tensor& same) { return same.detach(); },
        [](const at::Tensor& gradient) { return gradient.new_zeros(gradient.sizes()); });
  }

  const std::shared_ptr<const BackwardGraph> graph_;
  const bool is_global_;
};

}  // namespace

void AddCustomGradientKernel(KernelRegistry& kernels) {
  kernels.Add<CustomGradientKernel>("gradmesh.custom_gradient");
}

}  // namespace gradmesh::rank
