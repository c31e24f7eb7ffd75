// Implements the operators that read rows by id. They read an EmbeddingTable, or else an ordinary
// tensor if the variable is also used whole, as a tied embedding is.

#include "ATen/TensorOperators.h"
#include "ATen/core/grad_mode.h"
#include "ATen/ops/embedding.h"
#include "ATen/ops/embedding_bag.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "worker/rank/ops/kernel_registry.h"

namespace gradmesh::rank {
namespace {

// Reads rows and makes them an autograd leaf. `shape` is the result's, without the table's width.
absl::StatusOr<at::Tensor> ReadTable(Pass& pass, const Device& device, EmbeddingTable& table,
                                     std::shared_ptr<const LookupIndex> use,
                                     std::vector<int64_t> shape, int64_t frozen_row,
                                     bool is_dummy) {
  if (is_dummy) use = std::make_shared<LookupIndex>(LookupIndex::Lookup(device, {}));
  const int64_t rows = table.variable().shape(0);
  if (!use->distinct.empty() && (use->distinct.front() < 0 || use->distinct.back() >= rows)) {
    return BadInput(
        "the id ", use->distinct.front() < 0 ? use->distinct.front() : use->distinct.back(),
        " is outside the table ", Quoted(table.variable().name()), ", which has ", rows, " rows");
  }
  GM_ASSIGN_OR_RETURN(EmbeddingTable::Lookup lookup, table.Read(std::move(use)));
  shape.push_back(table.variable().shape(1));
  at::Tensor leaf = std::exchange(lookup.result, {});
  if (at::GradMode::is_enabled() && table.variable().trainable()) {
    pass.table_leaves.push_back({&table, std::move(lookup), leaf.requires_grad_(), frozen_row});
  }
  // A dummy batch's zeros depend on its empty leaf, so that backward takes the same path on all
  // ranks.
  return is_dummy ? device.Zeros(shape) + leaf.sum() : leaf.view(shape);
}

class LookupKernel {
 public:
  explicit LookupKernel(const Binding& binding)
      : context_(binding.context),
        table_(dynamic_cast<EmbeddingTable*>(binding.shard("table"))),
        ids_value_(binding.value_id("ids")),
        ids_have_rows_(binding.value("ids").has_row_dimension()),
        has_sparse_gradient_(binding.shard("table") != nullptr &&
                             context_.device().gpu() == nullptr) {}

  absl::StatusOr<at::Tensor> operator()(Pass& pass, const c10::IValue& table, const at::Tensor& ids,
                                        int64_t frozen_row) const {
    if (table_ == nullptr) {
      return at::embedding(table.toTensor(), ids, frozen_row, /*scale_grad_by_freq=*/false,
                           /*sparse=*/has_sparse_gradient_);
    }

    const Device& device = context_.device();
    const auto feed = pass.batch.feeds.find(ids_value_);
    std::shared_ptr<const LookupIndex> use =
        feed == pass.batch.feeds.end() ? nullptr : feed->second.lookup_index;
    // Training ids are checked before the first step, so an id beyond the table is one that
    // training has never seen. It gets zeros.
    at::Tensor known = ids;
    at::Tensor is_unseen;
    if (use != nullptr && !pass.training && !use->distinct.empty() &&
        use->distinct.back() >= table_->variable().shape(0)) {
      is_unseen = ids.ge(table_->variable().shape(0));
      known = ids.masked_fill(is_unseen, 0);
      use = nullptr;
    }
    if (use == nullptr) {
      // Ids that the model computes are the only values for which the host waits during a step.
      GM_ASSIGN_OR_RETURN(const at::Tensor host, context_.ToHost(known.to(at::kLong).contiguous()));
      use = std::make_shared<LookupIndex>(
          LookupIndex::Lookup(device, {DataOf<int64_t>(host), static_cast<size_t>(host.numel())}));
    }
    // Ids that have no rows, such as positions, are real on every rank.
    GM_ASSIGN_OR_RETURN(const at::Tensor rows,
                        ReadTable(pass, device, *table_, std::move(use), ids.sizes().vec(),
                                  frozen_row, ids_have_rows_ && pass.batch.is_dummy()));
    return is_unseen.defined() ? rows.masked_fill(is_unseen.unsqueeze(-1), 0) : rows;
  }

 private:
  const RankContext& context_;
  // This is null if the variable is an ordinary tensor.
  EmbeddingTable* const table_;
  const int ids_value_;
  const bool ids_have_rows_;
  // The rows' gradients are then added to that of a tied variable's other use, without a dense
  // tensor of their own. A GPU would add them in no fixed order.
  const bool has_sparse_gradient_;
};

class SparseMatmulKernel {
 public:
  explicit SparseMatmulKernel(const Binding& binding)
      : device_(binding.context.device()),
        table_(dynamic_cast<EmbeddingTable*>(binding.shard("table"))),
        ids_value_(binding.value_id("ids")) {}

  // A sparse feature is not in the frame. The batch has its index instead.
  absl::StatusOr<at::Tensor> operator()(Pass& pass, const c10::IValue& table,
                                        const c10::IValue& /*ids*/) const {
    const std::shared_ptr<const LookupIndex>& use = pass.batch.feeds.at(ids_value_).lookup_index;
    if (table_ != nullptr) {
      return ReadTable(pass, device_, *table_, use, {pass.batch.tensor_rows()}, /*frozen_row=*/-1,
                       pass.batch.is_dummy());
    }
    const RowSums& sums = use->from_table;
    return std::get<0>(at::embedding_bag(table.toTensor(), sums.rows, sums.offsets,
                                         /*scale_grad_by_freq=*/false, /*mode=*/0, /*sparse=*/false,
                                         sums.weights, /*include_last_offset=*/true));
  }

 private:
  const Device& device_;
  // This is null if the variable is an ordinary tensor.
  EmbeddingTable* const table_;
  const int ids_value_;
};

}  // namespace

void AddEmbeddingKernels(KernelRegistry& kernels) {
  kernels.Add<LookupKernel>("gradmesh.lookup");
  kernels.Add<SparseMatmulKernel>("gradmesh.sparse_matmul");
}

}  // namespace gradmesh::rank
