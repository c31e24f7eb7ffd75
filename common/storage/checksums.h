#ifndef GRADMESH_COMMON_STORAGE_CHECKSUMS_H_
#define GRADMESH_COMMON_STORAGE_CHECKSUMS_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/crc/crc32c.h"

namespace gradmesh {

inline uint32_t ChecksumOf(std::string_view bytes) {
  return static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
}

// Computes a checksum for each block of a file, so that a reader can check a part by itself.
class BlockChecksums {
 public:
  explicit BlockChecksums(int64_t block_bytes) : block_bytes_(block_bytes) {}

  // Takes the file's next bytes.
  void Add(std::string_view bytes) {
    while (!bytes.empty()) {
      const int64_t filled = bytes_ % block_bytes_;
      if (filled == 0) values_.push_back(0);
      const std::string_view part = bytes.substr(0, block_bytes_ - filled);
      values_.back() =
          static_cast<uint32_t>(absl::ExtendCrc32c(absl::crc32c_t{values_.back()}, part));
      bytes_ += std::ssize(part);
      bytes.remove_prefix(part.size());
    }
  }

  int64_t bytes() const { return bytes_; }
  // Each value is the ChecksumOf one block. The last block may be short.
  const std::vector<uint32_t>& values() const { return values_; }

 private:
  int64_t block_bytes_;
  int64_t bytes_ = 0;
  std::vector<uint32_t> values_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_CHECKSUMS_H_
