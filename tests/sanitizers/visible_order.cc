// ThreadSanitizer sees how Abseil and gRPC order threads only if they are themselves built for it.
// These definitions come before the libraries', call those, and say what they have ordered.

#include <dlfcn.h>

#include "absl/base/internal/spinlock_wait.h"
#include "absl/status/status.h"
#include "absl/synchronization/blocking_counter.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "grpc/grpc.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the sanitizer's names.
extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace {

// The library's definition of the function that calls this. It takes no lock, as a static would.
template <typename Signature>
[[gnu::noinline]] Signature* Hidden(std::atomic<void*>& known) {
  if (known.load(std::memory_order_relaxed) == nullptr) {
    Dl_info caller = {};
    dladdr(__builtin_return_address(0), &caller);
    known.store(dlsym(RTLD_NEXT, caller.dli_sname), std::memory_order_relaxed);
  }
  return reinterpret_cast<Signature*>(known.load(std::memory_order_relaxed));
}

// Any thread that holds the lock may evaluate a condition.
struct VisibleCondition {
  bool Holds() const {
    __tsan_acquire(mutex);
    const bool holds = inner.Eval();
    __tsan_release(mutex);
    return holds;
  }

  absl::Mutex* mutex;
  const absl::Condition& inner;
  absl::Condition outer{this, &VisibleCondition::Holds};
};

using Timeout = absl::synchronization_internal::KernelTimeout;

}  // namespace

void absl::Mutex::lock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static std::atomic<void*> known;
  Hidden<void(Mutex*)>(known)(this);
  __tsan_acquire(this);
}

void absl::Mutex::lock_shared() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static std::atomic<void*> known;
  Hidden<void(Mutex*)>(known)(this);
  __tsan_acquire(this);
}

bool absl::Mutex::try_lock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static std::atomic<void*> known;
  const bool is_held = Hidden<bool(Mutex*)>(known)(this);
  if (is_held) __tsan_acquire(this);
  return is_held;
}

void absl::Mutex::unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static std::atomic<void*> known;
  __tsan_release(this);
  Hidden<void(Mutex*)>(known)(this);
}

void absl::Mutex::unlock_shared() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static std::atomic<void*> known;
  __tsan_release(this);
  Hidden<void(Mutex*)>(known)(this);
}

bool absl::Mutex::AwaitCommon(const Condition& cond, Timeout t) {
  static std::atomic<void*> known;
  const VisibleCondition visible = {this, cond};
  __tsan_release(this);
  const bool holds = Hidden<bool(Mutex*, const Condition&, Timeout)>(known)(this, visible.outer, t);
  __tsan_acquire(this);
  return holds;
}

bool absl::Mutex::LockWhenCommon(const Condition& cond, Timeout t,
                                 bool write) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  write ? lock() : lock_shared();
  return AwaitCommon(cond, t);
}

bool absl::CondVar::WaitCommon(Mutex* mutex, Timeout t) {
  static std::atomic<void*> known;
  __tsan_release(mutex);
  const bool has_timed_out = Hidden<bool(CondVar*, Mutex*, Timeout)>(known)(this, mutex, t);
  __tsan_acquire(mutex);
  return has_timed_out;
}

// Its inline readers look at the flag without the lock.
void absl::Notification::Notify() {
  const MutexLock lock(mutex_);
  notified_yet_.store(true, std::memory_order_release);
}

// The next four definitions replace functions that order threads by an atomic alone.
void absl::Notification::WaitForNotification() const {
  const MutexLock lock(mutex_, Condition(this, &Notification::HasBeenNotified));
}

bool absl::BlockingCounter::DecrementCount() {
  static std::atomic<void*> known;
  __tsan_release(this);
  return Hidden<bool(BlockingCounter*)>(known)(this);
}

void absl::BlockingCounter::Wait() {
  static std::atomic<void*> known;
  Hidden<void(BlockingCounter*)>(known)(this);
  __tsan_acquire(this);
}

// A thread waits here while another is in absl::call_once.
uint32_t absl::base_internal::SpinLockWait(std::atomic<uint32_t>* w, int n,
                                           const SpinLockWaitTransition* trans,
                                           SchedulingMode scheduling_mode) {
  static std::atomic<void*> known;
  const uint32_t found = Hidden<decltype(SpinLockWait)>(known)(w, n, trans, scheduling_mode);
  __tsan_acquire(w);
  return found;
}

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): gRPC's names.

// A batch ends after it has started, though only atomics may lie between the two threads.
grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static std::atomic<void*> known;
  __tsan_release(tag);
  return Hidden<decltype(grpc_call_start_batch)>(known)(call, ops, nops, tag, reserved);
}

struct grpc_cq_completion;

void grpc_cq_end_op(grpc_completion_queue* queue, void* tag, absl::Status error,
                    void (*done)(void*, grpc_cq_completion*), void* argument,
                    grpc_cq_completion* storage, bool is_internal) {
  static std::atomic<void*> known;
  __tsan_acquire(tag);
  Hidden<decltype(grpc_cq_end_op)>(known)(queue, tag, std::move(error), done, argument, storage,
                                          is_internal);
}

// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
