#ifndef GRADMESH_COORDINATOR_PERSISTENCE_DISK_RESERVE_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_DISK_RESERVE_H_

#include <cstdint>
#include <string>

namespace gradmesh::coordinator {

// A file that only takes up space. It shrinks when its disk is full, so that the database can still
// record the changes by which users free more. A reserve that cannot be made is simply empty.
//
// A DiskReserve is not thread-safe.
class DiskReserve {
 public:
  explicit DiskReserve(const std::string& path);
  DiskReserve(const DiskReserve&) = delete;
  DiskReserve& operator=(const DiskReserve&) = delete;
  ~DiskReserve();

  // Grows the file to its full size, if the disk has room to spare.
  void Refill();
  // Frees a part of the reserve, but keeps the fraction `kept` of its full size. Returns false if
  // there was nothing to free.
  bool Release(double kept);

 private:
  // The file stays open, so that nothing is written to a bare mount point.
  const int descriptor_;
  int64_t full_size_ = 0;
  int64_t size_ = 0;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_DISK_RESERVE_H_
