#include "worker/rank/ops/linear_map.h"
#include "worker/rank/ops/manual_gradient.h"

namespace gradmesh::rank {

at::Tensor ApplyLinearMap(const at::Tensor& x, const TensorMap& map, TensorMap transpose) {
  return WithGradient({x}, {map(Detached(x))},
                      [transpose = std::move(transpose)](const Tensors& gradients) {
                        return Tensors{transpose(gradients[0])};
                      })[0];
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
