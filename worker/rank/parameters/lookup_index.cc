#include "worker/rank/parameters/lookup_index.h"

#include <algorithm>

#include "worker/kernels/id_index.h"

namespace gradmesh::rank {

at::Tensor RowSums::Of(const Device& device, const at::Tensor& matrix) const {
  const int64_t count = offsets.defined() ? offsets.numel() - 1 : rows.numel();
  const int64_t width = matrix.size(1);
  at::Tensor out = device.Empty({count, width});
  if (offsets.defined()) {
    device.kernels().SumRows(device.stream(), DataOf<float>(matrix), width,
                             {count, rows.numel(), DataOf<int64_t>(offsets), DataOf<int64_t>(rows),
                              DataOf<float>(weights)},
                             DataOf<float>(out));
  } else {
    device.kernels().GatherRows(device.stream(), DataOf<float>(matrix), width,
                                DataOf<int64_t>(rows), count, DataOf<float>(out));
  }
  return out;
}

LookupIndex LookupIndex::Lookup(const Device& device, std::span<const int64_t> ids) {
  kernels::IdIndex index = kernels::IdIndex::Of(ids);
  return {.distinct = std::move(index.distinct),
          .from_table = {device.Upload(std::vector(ids.begin(), ids.end()))},
          .from_distinct = {device.Upload(std::move(index.groups))},
          .to_distinct = {device.Upload(std::move(index.positions)),
                          device.Upload(std::move(index.offsets))}};
}

LookupIndex LookupIndex::Product(const Device& device, data::SparseRows matrix) {
  kernels::IdIndex index = kernels::IdIndex::Of(matrix.indices);
  std::vector<int64_t> row_of_entry(matrix.indices.size());
  for (int64_t row = 0; row + 1 < std::ssize(matrix.offsets); ++row) {
    std::fill(row_of_entry.begin() + matrix.offsets[row],
              row_of_entry.begin() + matrix.offsets[row + 1], row);
  }
  std::vector<float> transposed_weights(matrix.indices.size());
  for (size_t i = 0; i < transposed_weights.size(); ++i) {
    transposed_weights[i] = matrix.weights[index.positions[i]];
    index.positions[i] = row_of_entry[index.positions[i]];
  }
  const at::Tensor offsets = device.Upload(std::move(matrix.offsets));
  const at::Tensor weights = device.Upload(std::move(matrix.weights));
  return {.distinct = std::move(index.distinct),
          .from_table = {device.Upload(std::move(matrix.indices)), offsets, weights},
          .from_distinct = {device.Upload(std::move(index.groups)), offsets, weights},
          .to_distinct = {device.Upload(std::move(index.positions)),
                          device.Upload(std::move(index.offsets)),
                          device.Upload(std::move(transposed_weights))}};
}

}  // namespace gradmesh::rank
