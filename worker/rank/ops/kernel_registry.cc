#include "worker/rank/ops/kernel_registry.h"

#include "absl/log/absl_check.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh::rank {

const KernelRegistry& KernelRegistry::Get() {
  static const auto* const registry = [] {
    auto* kernels = new KernelRegistry;
    AddAttentionKernels(*kernels);
    AddBatchNormKernel(*kernels);
    AddBranchKernels(*kernels);
    AddConvolutionKernel(*kernels);
    AddCustomGradientKernel(*kernels);
    AddEmbeddingKernels(*kernels);
    AddFusedBatchNormKernel(*kernels);
    AddFusedRowsKernel(*kernels);
    AddGlobalBatchKernels(*kernels);
    AddGroupedLinearKernel(*kernels);
    AddLayerKernels(*kernels);
    AddLossKernels(*kernels);
    AddOutputLayerKernel(*kernels);
    AddPackingKernels(*kernels);
    AddRecurrentKernel(*kernels);
    AddSpatialKernels(*kernels);
    AddTensorParallelKernels(*kernels);
    AddUtilityKernels(*kernels);
    for (const v1::Operator& definition : ops::Registry().op()) {
      ABSL_CHECK(ops::IsAten(definition.name()) || kernels->binders_.contains(definition.name()))
          << definition.name() << " has a definition but no kernel";
    }
    return kernels;
  }();
  return *registry;
}

void KernelRegistry::Insert(std::string_view op, const std::vector<std::string_view>& types,
                            Binder binder) {
  const v1::Operator& definition = ops::DefinitionOf(op);
  ABSL_CHECK_EQ(definition.name(), op) << "a kernel has no definition";
  ABSL_CHECK_EQ(std::ssize(types), definition.arguments_size()) << "the arguments of " << op;
  for (int position = 0; position < definition.arguments_size(); ++position) {
    const ops::Parameter parameter = ops::ParameterAt(definition, position);
    ABSL_CHECK_EQ(types[position], parameter.type) << parameter.name << " of " << op;
  }
  ABSL_CHECK(binders_.emplace(op, std::move(binder)).second) << op << " has two kernels";
}

}  // namespace gradmesh::rank
