#include "worker/rank/ops/linear_map.h"

#include "torch/csrc/autograd/custom_function.h"

namespace gradmesh::rank {
namespace {

struct Maps : torch::CustomClassHolder {
  Maps(TensorMap map, TensorMap transpose) : map(std::move(map)), transpose(std::move(transpose)) {}

  TensorMap map;
  TensorMap transpose;
};

struct LinearMap : torch::autograd::Function<LinearMap> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const c10::intrusive_ptr<Maps>& maps) {
    context->saved_data["maps"] = c10::IValue::make_capsule(maps);
    return maps->map(x);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto maps = context->saved_data["maps"].toCapsule();
    return {static_cast<const Maps&>(*maps).transpose(gradients[0]), {}};
  }
};

}  // namespace

at::Tensor ApplyLinearMap(const at::Tensor& x, TensorMap map, TensorMap transpose) {
  return LinearMap::apply(x, c10::make_intrusive<Maps>(std::move(map), std::move(transpose)));
}

at::Tensor SumOver(const RankContext& context, comm::Communicator& group, const at::Tensor& x) {
  if (group.size() == 1) return x;
  const auto sum = [&context, &group](const at::Tensor& term) {
    at::Tensor total = term.clone(at::MemoryFormat::Contiguous);
    ThrowIfError(context.AllReduce(group, total));
    return total;
  };
  return ApplyLinearMap(x, sum, sum);
}

}  // namespace gradmesh::rank
