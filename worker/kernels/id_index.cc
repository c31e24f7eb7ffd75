#include "worker/kernels/id_index.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "hwy/contrib/sort/vqsort.h"

namespace gradmesh::kernels {
namespace {

// Sorts by id and then by position, with both packed into one key where they fit.
std::vector<int64_t> SortedPositions(std::span<const int64_t> ids) {
  std::vector<int64_t> keys(ids.size());
  const auto shift = std::bit_width(ids.size());
  int64_t all_bits = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    keys[i] = static_cast<int64_t>(static_cast<uint64_t>(ids[i]) << shift | i);
    all_bits |= ids[i];
  }
  if (std::bit_width(static_cast<uint64_t>(all_bits)) + shift < 64) {
    hwy::VQSort(keys.data(), keys.size(), hwy::SortAscending());
    for (int64_t& key : keys) key &= (int64_t{1} << shift) - 1;
  } else {
    std::iota(keys.begin(), keys.end(), 0);
    std::ranges::stable_sort(keys, {}, [&](int64_t position) { return ids[position]; });
  }
  return keys;
}

}  // namespace

IdIndex IdIndex::Of(std::span<const int64_t> ids) {
  IdIndex index = {.distinct = std::vector<int64_t>(ids.size()),
                   .offsets = std::vector<int64_t>(ids.size() + 1),
                   .positions = SortedPositions(ids),
                   .groups = std::vector<int64_t>(ids.size())};
  // The loop has no branch, which would be mispredicted at every other id.
  int64_t group = -1;
  int64_t previous = ids.empty() ? 0 : ~ids[index.positions[0]];
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t id = ids[index.positions[i]];
    group += id != previous;
    previous = id;
    index.distinct[group] = id;
    index.offsets[group + 1] = i + 1;
    index.groups[index.positions[i]] = group;
  }
  index.distinct.resize(group + 1);
  index.offsets.resize(group + 2);
  return index;
}

}  // namespace gradmesh::kernels
