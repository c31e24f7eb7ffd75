#ifndef GRADMESH_TESTS_DOUBLES_NFS_PAGES_H_
#define GRADMESH_TESTS_DOUBLES_NFS_PAGES_H_

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace gradmesh::doubles {

// An NFS client's cached copy of a file. Linux refreshes that copy when the file is opened, and
// extends each write to whole pages of it (nfs_can_extend_write in fs/nfs/write.c).
class NfsPages {
 public:
  static constexpr int64_t kPageBytes = 4096;

  struct Write {
    int64_t offset;
    std::string_view bytes;
  };

  explicit NfsPages(std::string copy = "") : copy_(std::move(copy)) {}

  // Changes the copy, and returns what the client sends to a server whose file has `file_size`
  // bytes. The result is valid until the next call.
  Write Extend(Write write, int64_t file_size) {
    const int64_t end = write.offset + std::ssize(write.bytes);
    copy_.resize(std::max(file_size, end));
    copy_.replace(write.offset, write.bytes.size(), write.bytes);
    const int64_t first = write.offset / kPageBytes * kPageBytes;
    const int64_t last = (end + kPageBytes - 1) / kPageBytes * kPageBytes;
    return {first, std::string_view(copy_).substr(first, last - first)};
  }

 private:
  std::string copy_;
};

}  // namespace gradmesh::doubles

#endif  // GRADMESH_TESTS_DOUBLES_NFS_PAGES_H_
