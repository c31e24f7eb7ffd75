#ifndef GRADMESH_TESTS_DOUBLES_CUDA_FAILED_ASSERTION_H_
#define GRADMESH_TESTS_DOUBLES_CUDA_FAILED_ASSERTION_H_

#include <atomic>
#include <cstdlib>
#include <string_view>

namespace gradmesh::doubles {

// A double of a device-side assert. The host runs ahead of a GPU, so timing decides which call is
// the first to fail, and all later ones fail too. Here CUDA_DOUBLE_FAILS_AT names the kind of that
// call: operator (the default), cublas, launch, event, communicator or free.
class FailedAssertion {
 public:
  static constexpr const char* kText = "device-side assert triggered";

  static void Trigger() { Get().is_triggered_ = true; }

  static bool IsFirstSeenBy(std::string_view kind) {
    if (!Get().is_triggered_) return false;
    const char* first = std::getenv("CUDA_DOUBLE_FAILS_AT");
    return kind == (first == nullptr ? "operator" : first) && !Get().is_seen_.exchange(true);
  }

  static bool Fails(std::string_view kind) { return IsFirstSeenBy(kind) || Get().is_seen_; }

 private:
  static FailedAssertion& Get() {
    static FailedAssertion state;
    return state;
  }

  std::atomic<bool> is_triggered_ = false;
  std::atomic<bool> is_seen_ = false;
};

}  // namespace gradmesh::doubles

#endif  // GRADMESH_TESTS_DOUBLES_CUDA_FAILED_ASSERTION_H_
