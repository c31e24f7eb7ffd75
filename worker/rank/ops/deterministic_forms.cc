// The replacements are kernels in LibTorch's dispatcher, so composite operators and autograd's
// formulas reach them too. Most replace only a backward kernel, and leave the forward pass as fast
// as it is.

#include "worker/rank/ops/deterministic_forms.h"

#include <array>
#include <memory>
#include <span>

#include "ATen/core/Reduction.h"
#include "ATen/core/dispatch/Dispatcher.h"
#include "ATen/ops/nll_loss2d_forward.h"
#include "absl/functional/function_ref.h"
#include "torch/library.h"
#include "worker/rank/ops/axis_taps.h"

namespace gradmesh::rank {
namespace {

// Gives access to one call of a replaced operator.
struct FormCall {
  const at::Tensor& tensor(int i) const { return arguments[i].toTensor(); }

  // Runs LibTorch's own kernel, under autograd.
  at::Tensor Original(torch::jit::Stack stack) const {
    op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, stack);
    return stack.back().toTensor();
  }

  const Device& device;
  const c10::OperatorHandle& op;
  const torch::jit::Stack& arguments;
  // Returns how many of the last dimensions the operator works along.
  int axes;
};

// Returns the gradient of a separable operator's input. The first argument is that of its output.
at::Tensor BackAlongAxes(const FormCall& call, at::IntArrayRef input_shape,
                         absl::FunctionRef<AxisTaps(int axis, AxisTaps::Sizes)> taps_of) {
  at::Tensor gradient = call.tensor(0);
  for (int axis = 0; axis < call.axes; ++axis) {
    const int64_t d = gradient.dim() - call.axes + axis;
    gradient =
        taps_of(axis, {input_shape[d], gradient.size(d)}).Transposed(call.device, gradient, d);
  }
  return gradient.contiguous();
}

// The arguments are (gradient, input).
at::Tensor AdaptiveMeanBackward(const FormCall& call) {
  return BackAlongAxes(call, call.tensor(1).sizes(), [](int /*axis*/, AxisTaps::Sizes sizes) {
    return AxisTaps::AdaptiveMean(sizes);
  });
}

// The arguments are (gradient, input, window, strides, padding, ceil_mode, count_include_pad,
// divisor_override). One number stands for all axes, and no strides for the window.
at::Tensor MeanPoolBackward(const FormCall& call) {
  const std::vector<int64_t> window = call.arguments[2].toIntVector();
  const std::vector<int64_t> strides = call.arguments[3].toIntVector();
  const std::vector<int64_t> padding = call.arguments[4].toIntVector();
  const auto given_divisor = call.arguments[7].toOptional<int64_t>();
  const AxisTaps::Divisor divisor = given_divisor                ? AxisTaps::Divisor::kOne
                                    : call.arguments[6].toBool() ? AxisTaps::Divisor::kPaddedCells
                                                                 : AxisTaps::Divisor::kRealCells;
  const at::Tensor gradient =
      BackAlongAxes(call, call.tensor(1).sizes(), [&](int axis, AxisTaps::Sizes sizes) {
        const auto of = [&](const std::vector<int64_t>& list) { return list[axis % list.size()]; };
        return AxisTaps::Pooling(
            sizes, {of(window), of(strides.empty() ? window : strides), of(padding)}, divisor);
      });
  return given_divisor ? gradient.div(*given_divisor) : gradient;
}

// The arguments are (gradient, input, padding), with the padding in pairs from the last axis.
template <AxisTaps (*kTaps)(AxisTaps::Sizes, int64_t)>
at::Tensor PadBackward(const FormCall& call) {
  const std::vector<int64_t> padding = call.arguments[2].toIntVector();
  return BackAlongAxes(call, call.tensor(1).sizes(), [&](int axis, AxisTaps::Sizes sizes) {
    return kTaps(sizes, padding[2 * (call.axes - 1L - axis)]);
  });
}

// The arguments are (gradient, output size, input shape, align_corners, a scale for each axis).
template <AxisTaps::Filter kFilter>
at::Tensor UpsampleBackward(const FormCall& call) {
  const std::vector<int64_t> input_shape = call.arguments[2].toIntVector();
  // CUDA's forward kernels copy a tensor whose size stays, whatever the scales are.
  if (call.tensor(0).sizes().equals(input_shape)) return call.tensor(0).clone();
  return BackAlongAxes(call, input_shape, [&](int axis, AxisTaps::Sizes sizes) {
    return AxisTaps::Interpolation(sizes, kFilter, call.arguments[3].toBool(),
                                   call.arguments[4 + axis].toOptional<double>(),
                                   call.tensor(0).scalar_type());
  });
}

// The arguments are (gradient, input, ..., indices). An index counts through all the pooled axes.
at::Tensor MaxPoolBackward(const FormCall& call) {
  const auto flat = [&](const at::Tensor& tensor) { return tensor.flatten(-call.axes); };
  at::Tensor gradient = call.tensor(0).new_zeros(call.tensor(1).sizes());
  flat(gradient).scatter_add_(-1, flat(call.arguments.back().toTensor()), flat(call.tensor(0)));
  return gradient;
}

// The arguments are (log probabilities, labels, class weights, reduction, ignore_index). Only the
// kernel's own reduction uses atomics.
at::Tensor SpatialNllLoss(const FormCall& call) {
  const at::Tensor& labels = call.tensor(1);
  auto weights = call.arguments[2].toOptional<at::Tensor>();
  if (weights && !weights->defined()) weights.reset();
  const int64_t reduction = call.arguments[3].toInt();
  const int64_t ignored = call.arguments[4].toInt();
  at::Tensor losses = std::get<0>(
      at::nll_loss2d_forward(call.tensor(0), labels, weights, at::Reduction::None, ignored));
  if (reduction == at::Reduction::None) return losses;
  if (reduction == at::Reduction::Sum) return losses.sum();
  const at::Tensor counts = labels.ne(ignored).flatten();
  const at::Tensor shares =
      weights ? weights->index_select(0, labels.flatten().mul(counts)).mul(counts) : counts;
  return losses.sum().div(shares.sum());
}

// The arguments are (input, dimension, ...). A tensor with a single line goes to CUB, whose scan
// groups its terms by timing and does not throw. Two lines go to a kernel with a fixed order.
at::Tensor ScanInFixedOrder(const FormCall& call) {
  const at::Tensor& x = call.tensor(0);
  if (x.numel() <= 1 || x.numel() != x.size(call.arguments[1].toInt())) {
    return call.Original(call.arguments);
  }
  torch::jit::Stack twice = call.arguments;
  twice[0] = x.flatten().expand({2, -1});
  twice[1] = 1;
  return call.Original(std::move(twice)).select(0, 0).view(x.sizes());
}

// The arguments are (input, dimension, index, source, reduction). Only sums have a deterministic
// kernel. A product takes one slice of the index at a time, within which no target repeats.
at::Tensor ScatterInFixedOrder(const FormCall& call) {
  if (call.arguments[4].toStringRef() != "multiply") return call.Original(call.arguments);
  const int64_t dimension = call.arguments[1].toInt();
  const at::Tensor& index = call.tensor(2);
  at::Tensor source = call.tensor(3);
  for (int64_t d = 0; d < index.dim(); ++d) source = source.narrow(d, 0, index.size(d));
  at::Tensor result = call.tensor(0).clone();
  if (index.dim() == 0) {
    return result.scatter(dimension, index, result.gather(0, index).mul(source));
  }
  for (int64_t i = 0; i < index.size(dimension); ++i) {
    const at::Tensor targets = index.narrow(dimension, i, 1);
    result = result.scatter(dimension, targets,
                            result.gather(dimension, targets).mul(source.narrow(dimension, i, 1)));
  }
  return result;
}

struct DeterministicForm {
  const char* replaces;
  at::Tensor (*compute)(const FormCall&);
  int axes = 0;
};

// Pooling along one axis arrives as pooling along two. LibTorch has a deterministic kernel for
// reflection_pad2d_backward, but it loses terms where the two reflections of an axis overlap.
constexpr auto kDeterministicForms = std::to_array<DeterministicForm>({
    {"_adaptive_avg_pool2d_backward", AdaptiveMeanBackward, 2},
    {"_adaptive_avg_pool3d_backward", AdaptiveMeanBackward, 3},
    {"avg_pool3d_backward", MeanPoolBackward, 3},
    {"adaptive_max_pool2d_backward", MaxPoolBackward, 2},
    {"adaptive_max_pool3d_backward", MaxPoolBackward, 3},
    {"fractional_max_pool2d_backward", MaxPoolBackward, 2},
    {"fractional_max_pool3d_backward", MaxPoolBackward, 3},
    {"max_pool3d_with_indices_backward", MaxPoolBackward, 3},
    {"reflection_pad1d_backward", PadBackward<AxisTaps::Reflection>, 1},
    {"reflection_pad2d_backward", PadBackward<AxisTaps::Reflection>, 2},
    {"reflection_pad3d_backward", PadBackward<AxisTaps::Reflection>, 3},
    {"replication_pad1d_backward", PadBackward<AxisTaps::Replication>, 1},
    {"replication_pad2d_backward", PadBackward<AxisTaps::Replication>, 2},
    {"replication_pad3d_backward", PadBackward<AxisTaps::Replication>, 3},
    {"upsample_linear1d_backward", UpsampleBackward<AxisTaps::Filter::kLinear>, 1},
    {"upsample_bilinear2d_backward", UpsampleBackward<AxisTaps::Filter::kLinear>, 2},
    {"upsample_bicubic2d_backward", UpsampleBackward<AxisTaps::Filter::kCubic>, 2},
    {"upsample_trilinear3d_backward", UpsampleBackward<AxisTaps::Filter::kLinear>, 3},
    {"nll_loss2d", SpatialNllLoss},
    {"cumprod", ScanInFixedOrder},
    {"logcumsumexp", ScanInFixedOrder},
    {"scatter.reduce", ScatterInFixedOrder},
});

class FormKernel final : public c10::OperatorKernel {
 public:
  FormKernel(const Device& device, const DeterministicForm& form) : device_(device), form_(form) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    stack->emplace_back(form_.compute({device_, op, arguments, form_.axes}));
  }

 private:
  const Device device_;
  const DeterministicForm form_;
};

// Names an operator that has no deterministic kernel for a GPU, and so runs on the host.
struct HostForm {
  const char* replaces;
  // If set, only the calls that this function accepts go to the host.
  bool (*applies)(at::ArrayRef<c10::IValue> arguments) = nullptr;
};

constexpr auto kHostForms = std::to_array<HostForm>({
    {"_upsample_bicubic2d_aa_backward"},
    {"_upsample_bilinear2d_aa_backward"},
    {"bincount", [](at::ArrayRef<c10::IValue> given) { return given[1].isTensor(); }},
    {"ctc_loss.Tensor"},
    {"grid_sampler_2d_backward"},
    {"grid_sampler_3d_backward"},
    {"histc",
     [](at::ArrayRef<c10::IValue> given) { return given[0].toTensor().is_floating_point(); }},
    {"index_reduce"},
    {"median.dim"},
    {"nanmedian.dim"},
    {"scatter_reduce.two",
     [](at::ArrayRef<c10::IValue> given) { return given[4].toStringRef() == "prod"; }},
});

class HostKernel final : public c10::OperatorKernel {
 public:
  HostKernel(at::Device device, const HostForm& form) : device_(device), form_(form) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const size_t arguments = op.schema().arguments().size();
    if (form_.applies != nullptr && !form_.applies(torch::jit::last(*stack, arguments))) {
      op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
      return;
    }
    MoveLast(*stack, arguments, at::kCPU);
    op.callBoxed(stack);
    MoveLast(*stack, op.schema().returns().size(), device_);
  }

 private:
  // Autograd records the copies, so gradients take the same way back.
  static void MoveLast(torch::jit::Stack& stack, size_t count, at::Device device) {
    for (c10::IValue& item : std::span(stack).last(count)) {
      if (item.isTensor() && item.toTensor().defined()) item = item.toTensor().to(device);
    }
  }

  const at::Device device_;
  const HostForm form_;
};

}  // namespace

void RegisterDeterministicForms(const Device& device) {
  // The device's autograd key comes before its kernels, and has none of its own to displace.
  const c10::DispatchKey key = c10::toRuntimePerBackendFunctionalityKey(
      c10::DispatchKey::AutogradFunctionality,
      c10::toBackendComponent(device.options().computeDispatchKey()));
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (const DeterministicForm& form : kDeterministicForms) {
    library.impl(form.replaces, torch::CppFunction::makeFromBoxedFunctor(
                                    std::make_unique<FormKernel>(device, form)));
  }
  for (const HostForm& form : kHostForms) {
    library.impl(form.replaces, torch::CppFunction::makeFromBoxedFunctor(
                                    std::make_unique<HostKernel>(device.options().device(), form)));
  }
}

}  // namespace gradmesh::rank
