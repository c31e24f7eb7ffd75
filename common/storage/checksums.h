#ifndef GRADMESH_COMMON_STORAGE_CHECKSUMS_H_
#define GRADMESH_COMMON_STORAGE_CHECKSUMS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"

namespace gradmesh {

inline uint32_t ChecksumOf(std::string_view bytes) {
  return static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
}

// Puts a line with the checksum of `contents` before them, in eight hexadecimal digits.
inline std::string WithChecksumLine(std::string_view contents) {
  return absl::StrFormat("%08x\n%s", ChecksumOf(contents), contents);
}

// Returns the contents that WithChecksumLine was given, or nothing if `stored` has changed since.
inline std::optional<std::string_view> CheckedContents(std::string_view stored) {
  const std::string_view contents = stored.substr(stored.find('\n') + 1);
  if (!stored.starts_with(absl::StrFormat("%08x\n", ChecksumOf(contents)))) return std::nullopt;
  return contents;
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
