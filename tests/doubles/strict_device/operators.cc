// The strict device's operators. Nearly all run LibTorch's CPU kernel on the same memory.

#include <set>

#include "ATen/Context.h"
#include "ATen/EmptyTensor.h"
#include "ATen/TensorOperators.h"
#include "ATen/core/dispatch/Dispatcher.h"
#include "ATen/ops/_reshape_alias_native.h"
#include "ATen/ops/as_strided_native.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"
#include "ATen/ops/linear.h"
#include "ATen/ops/scaled_dot_product_attention_native.h"
#include "ATen/ops/stack.h"
#include "ATen/ops/unfold_native.h"
#include "ATen/ops/view_native.h"
#include "tests/doubles/cuda/failed_assertion.h"
#include "tests/doubles/strict_device/strict_device.h"
#include "torch/library.h"

namespace gradmesh::doubles::strict {
namespace {

using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Returns whether the operator would make the host wait for a GPU, to learn a value or a shape.
bool Waits(const std::string& name) {
  static const auto& names = *new std::set<std::string>{
      "aten::_local_scalar_dense", "aten::_unique2", "aten::bincount",         "aten::equal",
      "aten::masked_select",       "aten::nonzero",  "aten::repeat_interleave"};
  return names.contains(name);
}

Tensor HostView(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  CheckStream(tensor.storage().data_ptr());
  const at::TensorOptions options(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  TORCH_CHECK(tensor.storage().data() != nullptr, "a tensor is used after its release");
  return at::from_blob(OnHost(tensor.data_ptr()), tensor.sizes(), tensor.strides(), options);
}

Tensor Empty(at::IntArrayRef shape, optional<at::ScalarType> type, optional<at::Layout> /*layout*/,
             optional<at::Device> /*device*/, optional<bool> /*pinned*/,
             optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(shape, Allocator(), kKeys, type.value_or(at::kFloat), format);
}

Tensor EmptyStrided(at::IntArrayRef shape, at::IntArrayRef strides, optional<at::ScalarType> type,
                    optional<at::Layout> /*layout*/, optional<at::Device> /*device*/,
                    optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(shape, strides, Allocator(), kKeys,
                                           type.value_or(at::kFloat));
}

// Resizes without keeping the values, which no caller needs.
const Tensor& Resize(const Tensor& tensor, at::IntArrayRef shape,
                     optional<at::MemoryFormat> /*format*/) {
  if (c10::multiply_integers(shape) > tensor.numel()) {
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(
        at::empty(shape, tensor.options()).storage());
    tensor.unsafeGetTensorImpl()->set_storage_offset(0);
  }
  if (tensor.sizes() != shape) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): as ATen has it.
}

Tensor CopyFrom(const Tensor& from, const Tensor& to, bool non_blocking) {
  CurrentQueue().Add(
      [from = HostView(from).detach(), to = HostView(to).detach()] { to.copy_(from); });
  counts().copies_to_host += to.is_cpu();
  counts().staged_copies += from.is_cpu() && !IsOnDefaultStream();
  const bool crosses = from.is_cpu() || to.is_cpu();
  if (crosses && non_blocking && IsPinned((from.is_cpu() ? from : to).storage().data())) return to;
  counts().waits += crosses;
  CurrentQueue().Synchronize();
  return to;
}

// Applies `map` to each tensor of a value.
c10::IValue MapTensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& map) {
  if (value.isTensor()) return value.toTensor().defined() ? map(value.toTensor()) : value;
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, MapTensors(list.get(i), map));
  return list;
}

bool IsWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// A CUDA kernel does not throw for an index out of range. It fails an assertion, and the host goes
// on with a result of the right shape.
void RunCpuKernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  const torch::jit::Stack before = *stack;
  try {
    op.redispatchBoxed(cpu, stack);
  } catch (const std::exception& error) {
    if (op.schema().name() == "aten::_assert_async") {
      stack->clear();
      return FailedAssertion::Trigger();
    }
    const std::string_view text = error.what();
    if (text.find("out of bounds") == std::string_view::npos &&
        text.find("index out of range") == std::string_view::npos) {
      throw;
    }
    FailedAssertion::Trigger();
    *stack = before;
    for (c10::IValue& argument : *stack) {
      argument = MapTensors(argument, [](const Tensor& tensor) {
        return tensor.scalar_type() == at::kLong ? tensor.mul(0) : tensor;
      });
    }
    op.redispatchBoxed(cpu, stack);
  }
}

void RunOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const bool uses_cublas = schema.name() == "aten::mm" || schema.name() == "aten::addmm";
  TORCH_CHECK(!uses_cublas || !FailedAssertion::Fails("cublas"),
              "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`");
  CheckAssertion("operator");
  CurrentQueue().Synchronize();
  counts().waits += Waits(schema.name());
  counts().copies_to_host += Waits(schema.name());

  const std::vector<c10::IValue> given = torch::jit::pop(*stack, schema.arguments().size());
  CheckDeterminism(schema, given);
  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t i = 0; i < given.size(); ++i) {
    const bool is_written = IsWritten(schema.arguments()[i]);
    stack->push_back(
        given[i].isDevice()
            ? c10::IValue(c10::Device(c10::kCPU))
            : MapTensors(given[i], [&](const Tensor& tensor) {
                // As on a GPU, a single number may come from the host.
                TORCH_CHECK(!tensor.is_cpu() || (tensor.dim() == 0 && !is_written), schema.name(),
                            " mixes tensors of the host and of the device, in its argument ",
                            schema.arguments()[i].name());
                Tensor view = HostView(tensor);
                if (is_written) written.emplace_back(view, tensor);
                return view;
              }));
  }
  RunCpuKernel(op, stack);

  for (const auto& [view, tensor] : written) {
    if (view.sizes() != tensor.sizes()) HostView(Resize(tensor, view.sizes(), {})).copy_(view);
  }
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); ++i) {
    (*stack)[i] = MapTensors((*stack)[i], [&](const Tensor& result) {
      for (const auto& [view, tensor] : written) {
        if (view.is_same(result)) return tensor;
      }
      Tensor tensor = at::empty(result.sizes(), result.options().device(kDevice));
      HostView(tensor).copy_(result);
      return tensor;
    });
  }
}

// LibTorch chooses cuDNN's arithmetic for a recurrent layer from one setting, in each pass. The
// setting for convolutions shows what the job has asked for.
void CheckRecurrentMath(at::ScalarType type) {
  const at::Context& context = at::globalContext();
  const bool has_tf32 = context.allowTF32CuDNN(at::Float32Op::RNN);
  TORCH_CHECK(type != at::kBFloat16 || has_tf32, "a bfloat16 recurrent layer has no tensor cores");
  TORCH_CHECK(type != at::kFloat || has_tf32 == context.allowTF32CuDNN(at::Float32Op::CONV),
              "a float32 recurrent layer does not follow the job's choice of TF32");
}

// Runs one recurrent layer with the batch axis first, and takes its weights as cuDNN does. `state`
// gets the last state.
Tensor Recur(const Tensor& input, std::vector<Tensor>& state, at::TensorList weights) {
  int64_t offset = 0;
  for (const Tensor& weight : weights) {
    TORCH_CHECK(weight.is_alias_of(weights[0]) && weight.is_contiguous() &&
                    weight.storage_offset() == offset,
                "the weights of a recurrent layer are not views of one flat buffer");
    offset += weight.numel();
  }
  const bool is_lstm = state.size() == 2;
  std::vector<Tensor> outputs;
  for (const Tensor& step : input.unbind(1)) {
    const auto x = at::linear(step, weights[0], weights[2]).chunk(is_lstm ? 4 : 3, -1);
    const auto h = at::linear(state[0], weights[1], weights[3]).chunk(is_lstm ? 4 : 3, -1);
    const auto gate = [&](int i) { return (x[i] + h[i]).sigmoid(); };
    if (is_lstm) state[1] = gate(1) * state[1] + gate(0) * (x[2] + h[2]).tanh();
    state[0] = is_lstm ? gate(3) * state[1].tanh()
                       : (x[2] + gate(0) * h[2]).tanh().lerp(state[0], gate(1));
    outputs.push_back(state[0].squeeze(0));
  }
  CheckRecurrentMath(input.scalar_type());
  if (outputs[0].requires_grad()) {
    outputs[0].register_hook(
        [type = input.scalar_type()](const Tensor& /*gradient*/) { CheckRecurrentMath(type); });
  }
  return at::stack(outputs, 1);
}

std::tuple<Tensor, Tensor, Tensor> Lstm(const Tensor& input, at::TensorList first,
                                        at::TensorList weights, bool /*has_biases*/,
                                        int64_t /*layers*/, double /*dropout*/, bool train,
                                        bool /*bidirectional*/, bool /*batch_first*/) {
  TORCH_CHECK(train || !at::GradMode::is_enabled(), "cuDNN has a backward pass only in training");
  std::vector<Tensor> state = first.vec();
  const Tensor outputs = Recur(input, state, weights);
  return {outputs, state[0], state[1]};
}

std::tuple<Tensor, Tensor> Gru(const Tensor& input, const Tensor& first, at::TensorList weights,
                               bool /*has_biases*/, int64_t /*layers*/, double /*dropout*/,
                               bool train, bool /*bidirectional*/, bool /*batch_first*/) {
  TORCH_CHECK(train || !at::GradMode::is_enabled(), "cuDNN has a backward pass only in training");
  std::vector<Tensor> state = {first};
  const Tensor outputs = Recur(input, state, weights);
  return {outputs, state[0]};
}

// Where it is enabled, LibTorch may choose cuDNN's attention.
Tensor Attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const optional<Tensor>& mask, double dropout, bool causal, optional<double> scale,
                 bool grouped) {
  const bool is_cudnn = at::globalContext().userEnabledCuDNNSDP();
  TORCH_CHECK(!is_cudnn || !mask, "cuDNN's attention ignores the mask of a query with no key");
  counts().unrepeatable_kernels += is_cudnn;
  return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale,
                                                  grouped);
}

// NOLINTBEGIN(bugprone-throwing-static-initialization)
TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<RunOnHost>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("resize_", Resize);
  library.impl("_copy_from", CopyFrom);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  // The generic kernels of these operators would ask the device for a convolution of its own.
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<RunOnHost>());
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("lstm.input", Lstm);
  library.impl("gru.input", Gru);
  library.impl("scaled_dot_product_attention", Attention);
}
// NOLINTEND(bugprone-throwing-static-initialization)

}  // namespace

}  // namespace gradmesh::doubles::strict
