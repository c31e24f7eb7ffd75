// Implements the operators that lead from one rank's rows to the global batch and back; see
// common/compiler/passes/global_batch.h.

#include <memory>

#include "worker/rank/ops/batch_exchange.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/linear_map.h"

namespace gradmesh::rank {
namespace {

// An exchange runs as a kernel only if the batch is one micro-batch. Otherwise the executor carries
// it out between passes; see executor/batch_passes.h.
class GatherBatchKernel {
 public:
  explicit GatherBatchKernel(const Binding& binding)
      : context_(binding.context), graph_(binding.graph), node_(binding.node()) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x) const {
    const auto exchange =
        std::make_shared<BatchExchange>(context_, graph_, node_, std::span(&pass.batch, 1));
    const auto forward = [exchange](const at::Tensor& term) {
      exchange->Add(term);
      return exchange->Finish();
    };
    const auto backward = [exchange](const at::Tensor& gradient) {
      exchange->SumGradients(gradient);
      return exchange->GradientOf(0);
    };
    return exchange->is_linear() ? ApplyLinearMap(x, forward, backward) : forward(x);
  }

 private:
  const RankContext& context_;
  const v1::Graph& graph_;
  const v1::Node& node_;
};

// BatchExchange reads the kind of the exchange from the node.
class ReduceBatchKernel {
 public:
  explicit ReduceBatchKernel(const Binding& binding) : exchange_(binding) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x, std::string_view /*reduction*/) const {
    return exchange_(pass, x);
  }

 private:
  const GatherBatchKernel exchange_;
};

// A dummy batch takes the first row.
class TakeRowsKernel {
 public:
  explicit TakeRowsKernel(const Binding& binding)
      : device_(binding.context.device()), dimension_(binding.value("x").row_dimension()) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x) const {
    const Batch& batch = pass.batch;
    const int64_t per_row = x.size(dimension_) / batch.global_rows;
    if (batch.is_dummy()) return x.narrow(dimension_, 0, per_row);
    if (!batch.positions) {
      return x.narrow(dimension_, batch.share.begin * per_row, batch.share.size() * per_row);
    }
    return x.unflatten(dimension_, {batch.global_rows, per_row})
        .index_select(dimension_, device_.Upload(*batch.positions))
        .flatten(dimension_, dimension_ + 1);
  }

 private:
  const Device& device_;
  const int dimension_;
};

// The empty tensor of the other micro-batches still depends on `x`, so that the backward pass runs
// the same collectives on all ranks.
struct TakeOnceKernel {
  explicit TakeOnceKernel(const Binding& /*binding*/) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x) const {
    const at::Tensor items = x.dim() == 0 ? x.unsqueeze(0) : x;
    const bool has_first_row = !pass.batch.is_dummy() && pass.batch.share.begin == 0;
    return has_first_row ? items : items.narrow(0, 0, 0);
  }
};

struct GlobalSizeKernel {
  explicit GlobalSizeKernel(const Binding& /*binding*/) {}

  int64_t operator()(Pass& pass, int64_t size) const {
    return size / pass.batch.tensor_rows() * pass.batch.global_rows;
  }
};

}  // namespace

void AddGlobalBatchKernels(KernelRegistry& kernels) {
  kernels.Add<GatherBatchKernel>("lowered.gather_batch");
  kernels.Add<ReduceBatchKernel>("lowered.reduce_batch");
  kernels.Add<TakeRowsKernel>("lowered.take_rows");
  kernels.Add<TakeOnceKernel>("lowered.take_once");
  kernels.Add<GlobalSizeKernel>("lowered.global_size");
}

}  // namespace gradmesh::rank
