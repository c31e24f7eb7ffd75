#include "worker/rank/device/device.h"

#include "ATen/Context.h"
#include "ATen/Parallel.h"
#include "ATen/Version.h"
#include "ATen/core/dispatch/Dispatcher.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"
#include "ATen/ops/zeros.h"
#include "c10/core/StreamGuard.h"
#include "c10/core/impl/VirtualGuardImpl.h"
#include "worker/kernels/cpu/product.h"
#include "worker/rank/device/host_memory.h"

namespace gradmesh::rank {
namespace {

// Asks LibTorch whether oneDNN supports a type. The answer heeds ONEDNN_MAX_CPU_ISA, but is also
// true for types that oneDNN only emulates, slowly.
bool OneDnnSays(const char* question) {
  const auto handle = c10::Dispatcher::singleton().findSchema({question, ""});
  return handle.has_value() && handle->typed<bool()>().call();
}

DeviceEvent RecordEvent(c10::Stream stream) {
  auto event = std::make_shared<c10::Event>(stream.device_type());
  event->record(stream);
  return event;
}

template <typename T>
at::Tensor Adopt(std::vector<T> values) {
  const at::TensorOptions options(c10::CppTypeToScalarType<T>::value);
  if (values.empty()) return at::empty({0}, options);
  auto* owner = new std::vector<T>(std::move(values));
  return at::from_blob(
      owner->data(), {std::ssize(*owner)}, [owner](void*) { delete owner; }, options);
}

}  // namespace

at::ScalarType ToScalarType(v1::DataType type) {
  switch (type) {
    case v1::FLOAT64:
      return at::kDouble;
    case v1::FLOAT16:
      return at::kHalf;
    case v1::BFLOAT16:
      return at::kBFloat16;
    case v1::INT64:
      return at::kLong;
    case v1::INT32:
      return at::kInt;
    case v1::BOOL:
      return at::kBool;
    case v1::UINT8:
      return at::kByte;
    case v1::INT8:
      return at::kChar;
    case v1::INT16:
      return at::kShort;
    case v1::COMPLEX64:
      return at::kComplexFloat;
    case v1::COMPLEX128:
      return at::kComplexDouble;
    default:
      return at::kFloat;
  }
}

Device Device::Cpu(int threads) {
  at::set_num_threads(threads);
  TuneHostAllocator();
  // ATEN_CPU_CAPABILITY then limits our kernels as it does LibTorch's.
  if (at::get_cpu_capability() == "AVX2") kernels::AvoidAvx512();
  return {};
}

Device Device::On(const Gpu& gpu, int threads, Numerics numerics) {
  at::Context& context = at::globalContext();
  context.setAllowTF32CuBLAS(numerics.tf32);
  context.setAllowTF32CuDNN(numerics.tf32);
  context.setAllowFP16ReductionCuBLAS(false);
  context.setAllowBF16ReductionCuBLAS(false);
  // A run repeats bit for bit only if no kernel adds with atomics or is chosen by timing.
  context.setDeterministicAlgorithms(numerics.deterministic, /*warn_only=*/false);
  context.setDeterministicFillUninitializedMemory(false);
  context.setDeterministicCuDNN(numerics.deterministic);
  context.setBenchmarkCuDNN(!numerics.deterministic);

  Device device = Cpu(threads);
  const c10::impl::VirtualGuardImpl streams(gpu.device().type());
  device.gpu_ = &gpu;
  device.tf32_ = numerics.tf32;
  device.compute_stream_ = streams.getStream(gpu.device());
  device.copy_stream_ = streams.getNewStream(gpu.device());
  return device;
}

bool Device::Multiplies(at::ScalarType type) const {
  if (gpu_ != nullptr) return true;
  if (type == at::kBFloat16) {
    return __builtin_cpu_supports("avx512bf16") && OneDnnSays("mkldnn::_is_mkldnn_bf16_supported");
  }
  return __builtin_cpu_supports("avx512fp16") && OneDnnSays("mkldnn::_is_mkldnn_fp16_supported");
}

double Device::PeakFlops(at::ScalarType type) const {
  if (gpu_ != nullptr) {
    const Gpu::Peak peak = gpu_->peak();
    if (Has16Bits(type)) return peak.tensor_cores;
    return tf32_ ? peak.tensor_cores / 2 : peak.float32;
  }
  const double float32 = at::get_num_threads() * kernels::MeasureFlopsOfCore();
  if (!Has16Bits(type) || !Multiplies(type)) return float32;
  return float32 * (type == at::kBFloat16 && __builtin_cpu_supports("amx-bf16") ? 16 : 2);
}

// Without TF32, LibTorch asks cuDNN for plain multiply-adds for every type but float16, so bfloat16
// would lose the tensor cores. It reads the setting again in the backward pass.
void Device::PrepareRecurrence(at::ScalarType type) const {
  at::globalContext().setFloat32Precision(
      at::Float32Backend::CUDA, at::Float32Op::RNN,
      tf32_ || Has16Bits(type) ? at::Float32Precision::TF32 : at::Float32Precision::IEEE);
}

// cuDNN fills a mask with a finite number, so a query with no allowed key would attend to all keys
// where it should get zeros. The backward pass follows the choice of the forward pass.
void Device::PrepareAttention(bool is_masked) const {
  at::Context& context = at::globalContext();
  if (gpu_ != nullptr) context.setSDPUseCuDNN(!is_masked && !context.deterministicAlgorithms());
}

void Device::CheckForFault() const {
  if (compute_stream_) compute_stream_->query();
}

at::Tensor Device::Empty(at::IntArrayRef shape, at::ScalarType type) const {
  return at::empty(shape, options(type));
}

at::Tensor Device::Zeros(at::IntArrayRef shape, at::ScalarType type) const {
  return at::zeros(shape, options(type));
}

at::Tensor Device::PersistentZeros(at::IntArrayRef shape, at::ScalarType type) const {
  const int64_t bytes = Product(shape) * static_cast<int64_t>(c10::elementSize(type));
  return gpu_ || bytes < kHugePageBytes ? Zeros(shape, type) : MappedZeros(shape, type);
}

at::Tensor Device::HostBuffer(at::IntArrayRef shape, at::ScalarType type) const {
  return at::empty(shape, at::TensorOptions(type).pinned_memory(gpu_ != nullptr));
}

at::Tensor Device::Upload(const at::Tensor& host) const {
  if (gpu_ == nullptr) return host;
  at::Tensor tensor = Empty(host.sizes(), host.scalar_type());
  if (tensor.numel() == 0) return tensor;
  // A copy from pageable memory would wait for the stream.
  tensor.copy_(host.is_pinned() ? host : HostBuffer(host.sizes(), host.scalar_type()).copy_(host),
               /*non_blocking=*/true);
  // The allocator knows only the stream that asked for a block, and would reuse it too early.
  c10::impl::VirtualGuardImpl(gpu_->device().type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), *compute_stream_);
  return tensor;
}

at::Tensor Device::Upload(std::vector<int64_t> values) const {
  return Upload(Adopt(std::move(values)));
}

at::Tensor Device::Upload(std::vector<float> values) const {
  return Upload(Adopt(std::move(values)));
}

DeviceEvent Device::Stage(absl::FunctionRef<void()> upload) const {
  const c10::OptionalStreamGuard guard(copy_stream_);
  upload();
  return gpu_ ? RecordEvent(*copy_stream_) : nullptr;
}

void Device::WaitFor(const DeviceEvent& event) const {
  if (event) event->block(*compute_stream_);
}

Download Device::StartDownload(const at::Tensor& tensor) const {
  at::Tensor host;
  return gpu_ ? StartCopy(tensor, host) : Download{tensor};
}

Download Device::StartCopy(const at::Tensor& tensor, at::Tensor& host) const {
  if (!host.defined() || host.sizes() != tensor.sizes() || host.dtype() != tensor.dtype()) {
    host.reset();
    host = gpu_ ? HostBuffer(tensor.sizes(), tensor.scalar_type())
                : PersistentZeros(tensor.sizes(), tensor.scalar_type());
  }
  host.copy_(tensor, /*non_blocking=*/true);
  return {host, gpu_ ? RecordEvent(*compute_stream_) : nullptr};
}

at::Tensor Own(at::Tensor tensor) {
  // A view also holds its base, which would count as a second user of the memory.
  if (tensor.use_count() == 1 && tensor.is_view()) tensor = tensor.tensor_data();
  const bool alone = tensor.use_count() == 1 && tensor.storage().use_count() == 1;
  if (alone && tensor.is_contiguous() && tensor.nbytes() == tensor.storage().nbytes()) {
    return tensor;
  }
  return tensor.clone(at::MemoryFormat::Contiguous);
}

void GiveUpMemory(const at::Tensor& tensor) {
  tensor.storage().set_data_ptr_noswap(at::DataPtr(nullptr, tensor.device()));
}

void RegainMemory(const at::Tensor& tensor) {
  const at::Storage& storage = tensor.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
}

}  // namespace gradmesh::rank
