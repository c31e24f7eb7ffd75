#ifndef GRADMESH_TESTS_CONFORMANCE_MEMORY_H_
#define GRADMESH_TESTS_CONFORMANCE_MEMORY_H_

#include <cstdint>
#include <vector>

#include "common/base/stream.h"

// The memory that a back end under test works on. A test program links one definition of these.
namespace gradmesh::conformance {

Stream TestStream();
void* Allocate(size_t bytes);
void Free(void* pointer);
// Both copies are ordered on the test stream, and CopyOut waits for its result.
void CopyIn(void* to, const void* from, size_t bytes);
void CopyOut(void* to, const void* from, size_t bytes);

template <typename T>
class Array {
 public:
  explicit Array(const std::vector<T>& values)
      : size_(values.size()), data_(static_cast<T*>(Allocate((size_ + 1) * sizeof(T)))) {
    if (size_ > 0) CopyIn(data_, values.data(), size_ * sizeof(T));
  }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() { Free(data_); }

  T* data() const { return data_; }

  std::vector<T> Read() const {
    std::vector<T> values(size_);
    if (size_ > 0) CopyOut(values.data(), data_, size_ * sizeof(T));
    return values;
  }

 private:
  const size_t size_;
  T* const data_;
};

}  // namespace gradmesh::conformance

#endif  // GRADMESH_TESTS_CONFORMANCE_MEMORY_H_
