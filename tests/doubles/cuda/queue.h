#ifndef GRADMESH_TESTS_DOUBLES_CUDA_QUEUE_H_
#define GRADMESH_TESTS_DOUBLES_CUDA_QUEUE_H_

#include <cstdint>
#include <deque>
#include <functional>

#include "absl/synchronization/mutex.h"

// The streams and the memory that the doubles of a GPU share.
namespace gradmesh::doubles {

// A double of a CUDA stream. Its work runs only when something waits for it, which is as late as a
// GPU might run it, so that a missing wait gives a wrong result every time.
class Queue {
 public:
  // A double of an event.
  struct Mark {
    bool HasPassed() const { return queue == nullptr || queue->done_ >= position; }
    // Runs the queue up to this mark. Returns false if it gets stuck before.
    bool Reach() const { return queue == nullptr || queue->RunTo(position); }

    Queue* queue = nullptr;
    int64_t position = 0;
  };

  void Add(std::function<void()> work);
  // Adds work that holds up all later work until it returns true.
  void AddUntilTrue(std::function<bool()> work);
  void WaitFor(Mark mark);

  Mark End();
  // Runs all queued work, as a blocking call does. On a stuck queue, where a real stream would
  // hang, it ends the process.
  void Synchronize();

 private:
  bool RunTo(int64_t position);

  absl::Mutex mutex_;
  std::deque<std::function<bool()>> work_ ABSL_GUARDED_BY(mutex_);
  int64_t added_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<int64_t> done_ = 0;
};

// Device memory is host memory under an address that the host cannot read. It starts as NaNs.
void* AllocateOnDevice(size_t bytes);
void FreeOnDevice(void* device);
// Returns the host's address of device memory. It ends the process if it is given a pointer to host
// memory.
void* HostAddress(const void* device);

template <typename T>
T* OnHost(T* device) {
  return static_cast<T*>(HostAddress(device));
}

}  // namespace gradmesh::doubles

#endif  // GRADMESH_TESTS_DOUBLES_CUDA_QUEUE_H_
