// The operators that read rows by id: from a EmbeddingTable, or else from a variable that is also
// used whole.

#include "ATen/TensorOperators.h"
#include "ATen/core/grad_mode.h"
#include "ATen/ops/embedding.h"
#include "ATen/ops/embedding_bag.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {
namespace {

// `shape` is that of the result, without the table's width.
absl::StatusOr<at::Tensor> ReadTable(Pass& pass, const Device& device, EmbeddingTable& table,
                                     std::shared_ptr<const RowUse> use, std::vector<int64_t> shape,
                                     int64_t frozen_row, bool is_filler) {
  if (is_filler) use = std::make_shared<RowUse>(RowUse::Lookup(device, {}));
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
  // A filler's zeros depend on its empty leaf, so that backward takes the same path on all ranks.
  return is_filler ? device.Zeros(shape) + leaf.sum() : leaf.view(shape);
}

}  // namespace

Operator BindLookup(const Binding& binding) {
  auto* const table = dynamic_cast<EmbeddingTable*>(binding.shard(0));
  const int ids_value = binding.node().arguments(1).value();
  // Ids with no rows, such as positions, are real on every rank.
  const bool has_rows = binding.argument(1).has_row_dimension();
  return [table, ids_value, has_rows, &context = binding.context](Pass& pass,
                                                                  torch::jit::Stack& stack) {
    const Device& device = context.device();
    at::Tensor ids = stack[1].toTensor();
    const int64_t frozen_row = stack[2].toInt();
    if (table == nullptr) return Return(stack, at::embedding(stack[0].toTensor(), ids, frozen_row));

    const auto feed = pass.batch.feeds.find(ids_value);
    std::shared_ptr<const RowUse> use =
        feed == pass.batch.feeds.end() ? nullptr : feed->second.row_use;
    // A feature's ids are checked before the first step, so any beyond the table are unseen ones.
    at::Tensor is_unseen;
    if (use != nullptr && !pass.training && !use->distinct.empty() &&
        use->distinct.back() >= table->variable().shape(0)) {
      is_unseen = ids.ge(table->variable().shape(0));
      ids = ids.masked_fill(is_unseen, 0);
      use = nullptr;
    }
    if (use == nullptr) {
      // Ids that the model computes are the one thing for which a step waits.
      GM_ASSIGN_OR_RETURN(const at::Tensor host, context.ToHost(ids.to(at::kLong).contiguous()));
      use = std::make_shared<RowUse>(
          RowUse::Lookup(device, {DataOf<int64_t>(host), static_cast<size_t>(host.numel())}));
    }
    GM_ASSIGN_OR_RETURN(at::Tensor rows,
                        ReadTable(pass, device, *table, std::move(use), ids.sizes().vec(),
                                  frozen_row, has_rows && pass.batch.is_filler()));
    if (is_unseen.defined()) rows = rows.masked_fill(is_unseen.unsqueeze(-1), 0);
    return Return(stack, std::move(rows));
  };
}

Operator BindSparseMatmul(const Binding& binding) {
  auto* const table = dynamic_cast<EmbeddingTable*>(binding.shard(0));
  const int input = binding.node().arguments(1).value();
  return [table, input, &device = binding.context.device()](Pass& pass, torch::jit::Stack& stack) {
    const std::shared_ptr<const RowUse>& use = pass.batch.feeds.at(input).row_use;
    if (table == nullptr) {
      const RowSums& sums = use->from_table;
      return Return(stack, std::get<0>(at::embedding_bag(
                               stack[0].toTensor(), sums.rows, sums.offsets,
                               /*scale_grad_by_freq=*/false, /*mode=*/0, /*sparse=*/false,
                               sums.weights, /*include_last_offset=*/true)));
    }
    GM_ASSIGN_OR_RETURN(at::Tensor sums,
                        ReadTable(pass, device, *table, use, {pass.batch.tensor_rows()},
                                  /*frozen_row=*/-1, pass.batch.is_filler()));
    return Return(stack, std::move(sums));
  };
}

}  // namespace gradmesh::rank
