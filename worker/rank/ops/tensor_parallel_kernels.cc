// Implements the operators that tensor parallelism puts around its regions. A rank's dummy row
// never leaves that rank. Where a rank, or its whole group, has no real row, a row of zeros stands
// in.

#include "ATen/ops/constant_pad_nd.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/linear_map.h"
#include "worker/rank/parameters/box_packer.h"

namespace gradmesh::rank {
namespace {

// Converts between the rows of one rank and the rows of its whole `model` group.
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

// An all-gather and a reduce-scatter are each other's backward pass.
template <bool kGathers>
class RowExchangeKernel {
 public:
  explicit RowExchangeKernel(const Binding& binding) : context_(binding.context) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x) const {
    const RowExchange exchange(context_, pass.batch);
    const TensorMap gather = [exchange](const at::Tensor& t) { return exchange.Gather(t); };
    const TensorMap scatter = [exchange](const at::Tensor& t) { return exchange.SumAndScatter(t); };
    return kGathers ? ApplyLinearMap(x, gather, scatter) : ApplyLinearMap(x, scatter, gather);
  }

 private:
  const RankContext& context_;
};

class TakePartKernel {
 public:
  explicit TakePartKernel(const Binding& binding) {
    const v1::Value& part = binding.graph.values(binding.node().results(0));
    dimension_ = part.split_dimension();
    range_ = binding.PartOf(part);
  }

  at::Tensor operator()(Pass& /*pass*/, const at::Tensor& x) const {
    return x.narrow(dimension_, range_.begin, range_.size());
  }

 private:
  int dimension_;
  Range range_;
};

class PadPartKernel {
 public:
  explicit PadPartKernel(const Binding& binding) {
    const v1::Value& part = binding.value("x");
    const Range range = binding.PartOf(part);
    // LibTorch takes the padding in pairs, starting from the last dimension.
    padding_.resize(2 * (part.shape_size() - 1L - part.split_dimension()));
    padding_.push_back(range.begin);
    padding_.push_back(part.shape(part.split_dimension()).size() - range.end);
  }

  at::Tensor operator()(Pass& /*pass*/, const at::Tensor& x) const {
    return at::constant_pad_nd(x, padding_);
  }

 private:
  std::vector<int64_t> padding_;
};

}  // namespace

void AddTensorParallelKernels(KernelRegistry& kernels) {
  kernels.Add<RowExchangeKernel<true>>("lowered.gather_rows");
  kernels.Add<RowExchangeKernel<false>>("lowered.scatter_rows");
  kernels.Add<TakePartKernel>("lowered.take_part");
  kernels.Add<PadPartKernel>("lowered.pad_part");
}

}  // namespace gradmesh::rank
