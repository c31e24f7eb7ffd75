#ifndef GRADMESH_TESTS_UNIT_STATUS_MATCHERS_H_
#define GRADMESH_TESTS_UNIT_STATUS_MATCHERS_H_

#include "absl/status/statusor.h"
#include "gmock/gmock.h"

// Abseil has these too, but its packages leave them out.
namespace gradmesh {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

inline auto IsOk() {
  return testing::ResultOf([](const auto& result) { return StatusOf(result); }, absl::OkStatus());
}

inline auto FailsWith(absl::StatusCode code, const std::string& text) {
  return testing::ResultOf([](const auto& result) { return StatusOf(result).ToString(); },
                           testing::AllOf(testing::StartsWith(absl::StatusCodeToString(code)),
                                          testing::HasSubstr(text)));
}

}  // namespace gradmesh

#endif  // GRADMESH_TESTS_UNIT_STATUS_MATCHERS_H_
