#ifndef GRADMESH_WORKER_RANK_OPS_KERNEL_REGISTRY_H_
#define GRADMESH_WORKER_RANK_OPS_KERNEL_REGISTRY_H_

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "worker/rank/ops/operator.h"
#include "worker/rank/ops/unboxing.h"

namespace gradmesh::rank {

// Holds the kernel of each of our own operators, as TORCH_LIBRARY_IMPL does for PyTorch's.
//
// A kernel takes the arguments of the operator's definition in proto/operators.txtpb, in that order
// and as the C++ types that unboxing.h lists. It runs under autograd, so it needs no backward pass
// if it is made of ATen calls. It returns a tensor, a number or a Stack of several results, or an
// absl::StatusOr of those. A kernel whose signature differs from its definition, and a definition
// with no kernel, end the process when the registry is first used.
class KernelRegistry {
 public:
  static const KernelRegistry& Get();

  // Adds a kernel that is a function of its arguments alone.
  template <typename Result, typename... Parameters>
  void Add(std::string_view op, Result (*kernel)(Parameters...)) {
    Insert(op, {Unboxed<std::decay_t<Parameters>>::kType...}, [kernel](const Binding& /*binding*/) {
      return [kernel](Pass& /*pass*/, torch::jit::Stack& stack) {
        return CallUnboxed<Parameters...>(kernel, stack);
      };
    });
  }

  // Adds a kernel that is a class. Each node gets one object, made from its Binding. The object's
  // const operator() takes the Pass before the arguments.
  template <typename Kernel>
  void Add(std::string_view op) {
    AddClass<Kernel>(op, &Kernel::operator());
  }

  // The node must have passed ops::CheckArguments.
  Operator Bind(const Binding& binding) const { return binders_.at(binding.node().op())(binding); }

 private:
  using Binder = std::function<Operator(const Binding&)>;

  template <typename Kernel, typename Result, typename... Parameters>
  void AddClass(std::string_view op, Result (Kernel::* /*call*/)(Pass&, Parameters...) const) {
    Insert(op, {Unboxed<std::decay_t<Parameters>>::kType...}, [](const Binding& binding) {
      return [kernel = Kernel(binding)](Pass& pass, torch::jit::Stack& stack) {
        const auto call = [&](Parameters... arguments) { return kernel(pass, arguments...); };
        return CallUnboxed<Parameters...>(call, stack);
      };
    });
  }

  void Insert(std::string_view op, const std::vector<std::string_view>& types, Binder binder);

  std::map<std::string, Binder> binders_;
};

// Each file of kernels defines one of these functions, which adds the kernels of that file.
void AddAttentionKernels(KernelRegistry& kernels);
void AddBatchNormKernel(KernelRegistry& kernels);
void AddBranchKernels(KernelRegistry& kernels);
void AddConvolutionKernel(KernelRegistry& kernels);
void AddCustomGradientKernel(KernelRegistry& kernels);
void AddEmbeddingKernels(KernelRegistry& kernels);
void AddFusedBatchNormKernel(KernelRegistry& kernels);
void AddFusedRowsKernel(KernelRegistry& kernels);
void AddGlobalBatchKernels(KernelRegistry& kernels);
void AddGroupedLinearKernel(KernelRegistry& kernels);
void AddLayerKernels(KernelRegistry& kernels);
void AddLossKernels(KernelRegistry& kernels);
void AddOutputLayerKernel(KernelRegistry& kernels);
void AddPackingKernels(KernelRegistry& kernels);
void AddRecurrentKernel(KernelRegistry& kernels);
void AddSpatialKernels(KernelRegistry& kernels);
void AddTensorParallelKernels(KernelRegistry& kernels);
void AddUtilityKernels(KernelRegistry& kernels);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_KERNEL_REGISTRY_H_
