// Implements a module's branches on the contents of tensors, and its checks of values.
//
// Both sides of a branch are in the graph. A gate gives None on the side that is not taken, the
// interpreter skips each node that has such an input, and `choose` joins the two sides again.

#include "ATen/Functions.h"
#include "common/base/status.h"
#include "worker/rank/ops/kernel_registry.h"

namespace gradmesh::rank {
namespace {

c10::IValue GateKernel(const at::Tensor& condition, bool side, const c10::IValue& x) {
  return condition.item<bool>() == side ? x : c10::IValue();
}

// A branch that lies inside a skipped one has no condition.
c10::IValue ChooseKernel(const c10::IValue& condition, const c10::IValue& if_true,
                         const c10::IValue& if_false) {
  if (condition.isNone()) return {};
  return condition.toTensor().item<bool>() ? if_true : if_false;
}

struct CheckKernel {
  explicit CheckKernel(const Binding& /*binding*/) {}

  absl::StatusOr<at::Tensor> operator()(Pass& pass, const at::Tensor& passes,
                                        std::string_view message) const {
    // Under tensor parallelism a dummy batch holds zeros, which are not the user's data.
    if (pass.batch.is_dummy() || passes.all().item<bool>()) return passes;
    return BadInput(message);
  }
};

}  // namespace

void AddBranchKernels(KernelRegistry& kernels) {
  kernels.Add("gradmesh.gate", GateKernel);
  kernels.Add("gradmesh.choose", ChooseKernel);
  kernels.Add<CheckKernel>("gradmesh.check");
}

}  // namespace gradmesh::rank
