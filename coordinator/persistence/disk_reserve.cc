#include "coordinator/persistence/disk_reserve.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>

namespace gradmesh::coordinator {
namespace {

// The reserve has this size, or a sixteenth of a smaller disk.
constexpr uint64_t kLargestReserve = 8 << 20;
// The reserve is freed in this many parts, because other writers take whatever is left over.
constexpr int64_t kReserveParts = 16;

}  // namespace

DiskReserve::DiskReserve(const std::string& path)
    : descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
  struct stat file = {};
  struct statvfs disk = {};
  if (fstat(descriptor_, &file) != 0 || fstatvfs(descriptor_, &disk) != 0) return;
  size_ = file.st_size;
  full_size_ = static_cast<int64_t>(std::min(kLargestReserve, disk.f_blocks / 16 * disk.f_frsize));
}

DiskReserve::~DiskReserve() {
  if (descriptor_ >= 0) close(descriptor_);
}

void DiskReserve::Refill() {
  struct statvfs disk = {};
  if (size_ >= full_size_ || fstatvfs(descriptor_, &disk) != 0) return;
  if (disk.f_bavail < 2 * static_cast<uint64_t>(full_size_) / disk.f_frsize) return;
  if (posix_fallocate(descriptor_, 0, full_size_) == 0) size_ = full_size_;
}

bool DiskReserve::Release(double kept) {
  const int64_t smaller =
      std::max(size_ - full_size_ / kReserveParts, static_cast<int64_t>(kept * full_size_));
  if (smaller >= size_ || ftruncate(descriptor_, smaller) != 0) return false;
  // A journaling file system reuses the blocks only once their release is on the disk.
  fsync(descriptor_);
  size_ = smaller;
  return true;
}

}  // namespace gradmesh::coordinator
