// S3's limits on multipart uploads, and the sizes of parts that keep within them.

#ifndef GRADMESH_COMMON_STORAGE_S3_PART_SIZES_H_
#define GRADMESH_COMMON_STORAGE_S3_PART_SIZES_H_

#include <algorithm>
#include <cstdint>

namespace gradmesh::s3 {

// Only the last part may be smaller than kSmallestPart.
inline constexpr int64_t kSmallestPart = int64_t{5} << 20;
inline constexpr int64_t kLargestPart = int64_t{5} << 30;
inline constexpr int kMostParts = 10'000;
inline constexpr int64_t kLargestObject = int64_t{5} << 40;

// Returns the size of a part, counted from 1. Parts are small, since several are in memory at once.
// The size doubles after each thousand parts, so that an object of unknown size can reach 5 TiB.
constexpr int64_t PartBytes(int number, int64_t expected_bytes) {
  const int64_t growing = (int64_t{8} << 20) << std::min((number - 1) / 1000, 10);
  return std::min(std::max(growing, expected_bytes / 1000 / 8), kLargestPart);
}

}  // namespace gradmesh::s3

#endif  // GRADMESH_COMMON_STORAGE_S3_PART_SIZES_H_
