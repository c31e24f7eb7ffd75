// The operators that lowering puts around tensor-parallel kernels. Filler rows never leave their
// rank. Where a rank, or its whole group, has no real row, a row of zeros stands in.

#include "ATen/ops/constant_pad_nd.h"
#include "worker/rank/ops/linear_map.h"
#include "worker/rank/ops/operator.h"
#include "worker/rank/parameters/pieces.h"

namespace gradmesh::rank {
namespace {

// Moves between the rows of one rank and those of its group along `model`.
class RowExchange {
 public:
  RowExchange(const RankContext& context, const Batch& batch)
      : context_(&context),
        rows_(batch.group_shares),
        mine_(batch.share.size()),
        all_(batch.group.size()) {}

  at::Tensor Gather(const at::Tensor& x) const {
    const at::Tensor own = x.contiguous();
    at::Tensor all = Resized(own, mine_, all_);
    const int64_t row_bytes = static_cast<int64_t>(own.nbytes()) / std::max<int64_t>(1, mine_);
    ThrowIfError(group().AllGather(context_->device().stream(), own.data_ptr(), all.data_ptr(),
                                   Scaled(rows_, row_bytes)));
    return all;
  }

  at::Tensor SumAndScatter(const at::Tensor& x) const {
    const at::Tensor all = x.to(at::kFloat).contiguous();
    at::Tensor own = Resized(all, all_, mine_);
    ThrowIfError(group().ReduceScatter(context_->device().stream(), all.data_ptr(),
                                       Scaled(rows_, all.numel() / std::max<int64_t>(1, all_)),
                                       own.data_ptr(), comm::Type::kFloat32));
    return own.to(x.scalar_type());
  }

 private:
  static at::Tensor Resized(const at::Tensor& like, int64_t from_rows, int64_t to_rows) {
    std::vector<int64_t> shape = like.sizes().vec();
    shape[0] = shape[0] / std::max<int64_t>(1, from_rows) * std::max<int64_t>(1, to_rows);
    return to_rows == 0 ? like.new_zeros(shape) : like.new_empty(shape);
  }

  comm::Communicator& group() const { return context_->group(MeshAxis::kModel); }

  const RankContext* context_;
  std::vector<Range> rows_;
  int64_t mine_;
  int64_t all_;
};

Operator BindExchange(const RankContext& context, bool gathers) {
  return [&context, gathers](Pass& pass, torch::jit::Stack& stack) {
    const RowExchange exchange(context, pass.batch);
    const TensorMap gather = [exchange](const at::Tensor& x) { return exchange.Gather(x); };
    const TensorMap scatter = [exchange](const at::Tensor& x) { return exchange.SumAndScatter(x); };
    return Return(stack, ApplyLinearMap(stack[0].toTensor(), gathers ? gather : scatter,
                                        gathers ? scatter : gather));
  };
}

}  // namespace

Range Binding::PartOf(const v1::Value& value) const {
  const comm::Communicator& group = context.group(MeshAxis::kModel);
  return EvenShare(value.shape(value.split_dimension()).size(), group.size(), group.rank());
}

Operator BindGatherRows(const Binding& binding) { return BindExchange(binding.context, true); }
Operator BindScatterRows(const Binding& binding) { return BindExchange(binding.context, false); }

Operator BindTakePart(const Binding& binding) {
  const v1::Value& part = binding.graph.values(binding.node().results(0));
  return [dimension = part.split_dimension(), range = binding.PartOf(part)](
             Pass& /*pass*/, torch::jit::Stack& stack) {
    return Return(stack, stack[0].toTensor().narrow(dimension, range.begin, range.size()));
  };
}

Operator BindPadPart(const Binding& binding) {
  const v1::Value& part = binding.argument(0);
  const Range range = binding.PartOf(part);
  // Pairs, from the last dimension.
  std::vector<int64_t> padding(2 * (part.shape_size() - 1L - part.split_dimension()));
  padding.insert(padding.end(),
                 {range.begin, part.shape(part.split_dimension()).size() - range.end});
  return [padding](Pass& /*pass*/, torch::jit::Stack& stack) {
    return Return(stack, at::constant_pad_nd(stack[0].toTensor(), padding));
  };
}

}  // namespace gradmesh::rank
