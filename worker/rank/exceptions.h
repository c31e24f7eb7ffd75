#ifndef GRADMESH_WORKER_RANK_EXCEPTIONS_H_
#define GRADMESH_WORKER_RANK_EXCEPTIONS_H_

#include <exception>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "c10/util/Exception.h"
#include "common/base/status.h"

namespace gradmesh::rank {

// Carries a status through code that autograd calls, which has no other way to fail.
struct StatusError : std::exception {
  explicit StatusError(absl::Status status) : status(std::move(status)) {}

  absl::Status status;
};

inline void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw StatusError(status);
}

// Recognizes the messages of LibTorch, CUDA and NCCL, and those of cuBLAS and cuDNN.
inline bool IsOutOfDeviceMemory(const absl::Status& status) {
  return absl::StrContains(status.message(), "out of memory") ||
         absl::StrContains(status.message(), "ALLOC_FAILED");
}

// CUDA reports a failed assertion in a kernel with this text, from any later call.
inline constexpr std::string_view kDeviceAssert = "device-side assert triggered";

inline bool IsDeviceAssert(const absl::Status& status) {
  return absl::StrContains(status.message(), kDeviceAssert);
}

// Kernels assert only what the job's data must satisfy, so no other GPU would do better. The
// message names no layer, because the host has run ahead of the kernel.
inline absl::Status ExplainDeviceAssert() {
  return BadInput(
      "a kernel on the GPU refused its input (", kDeviceAssert,
      "). Most likely a label, an index or a probability is out of range. The rank's log has the "
      "failed assertion, and a run with resources.device=cpu names the layer and the value");
}

// Classifies a library's error. A GPU's error other than an assertion is UNAVAILABLE, because a
// retry on another GPU may succeed. All other errors would recur.
inline absl::Status FromLibrary(std::string_view message) {
  if (absl::StrContains(message, kDeviceAssert)) return ExplainDeviceAssert();
  for (const std::string_view sign : {"CUDA error", "cuDNN error", "CUDA kernel"}) {
    if (absl::StrContains(message, sign)) return absl::UnavailableError(message);
  }
  // The CPU's gather and scatter report a bad index as a plain error, not as an IndexError.
  if (absl::StrContains(message, " is out of bounds for ")) {
    return absl::InvalidArgumentError(message);
  }
  return absl::InternalError(message);
}

// Returns the status for the exception that is being handled. Call it only inside a catch block or
// a terminate handler.
inline absl::Status ExplainTorchException() {
  try {
    throw;
  } catch (const StatusError& error) {
    return IsDeviceAssert(error.status) ? ExplainDeviceAssert() : error.status;
  } catch (const c10::IndexError& error) {
    // Only what the user gave can make an index go out of range.
    return absl::InvalidArgumentError(error.what_without_backtrace());
  } catch (const c10::Error& error) {
    return FromLibrary(error.what_without_backtrace());
  } catch (const std::exception&) {
    const absl::Status status = ExplainException();
    return absl::IsInternal(status) ? FromLibrary(status.message()) : status;
  }
}

// Runs `body`, which returns a status or a StatusOr, and turns what LibTorch throws into one.
template <typename Body>
auto Guarded(Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::exception&) {
    return ExplainTorchException();
  }
}

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EXCEPTIONS_H_
