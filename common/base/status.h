#ifndef GRADMESH_COMMON_BASE_STATUS_H_
#define GRADMESH_COMMON_BASE_STATUS_H_

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define GM_RETURN_IF_ERROR(expression)                            \
  do {                                                            \
    if (absl::Status gm_status = (expression); !gm_status.ok()) { \
      return gm_status;                                           \
    }                                                             \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): the target may be a declaration.
#define GM_CONCAT_EXPANDED(a, b) a##b
#define GM_CONCAT(a, b) GM_CONCAT_EXPANDED(a, b)
#define GM_ASSIGN_OR_RETURN_NAMED(result, target, ...) \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
#define GM_ASSIGN_OR_RETURN(target, ...) \
  GM_ASSIGN_OR_RETURN_NAMED(GM_CONCAT(gm_result_, __LINE__), target, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

namespace gradmesh {

// The user's job or data is at fault. Throughout gradmesh, that is what INVALID_ARGUMENT means.
template <typename... Parts>
absl::Status BadInput(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Marks `status` as the fault of one field of the JobSpec, such as "model.layers[2].dense". The
// client turns that into a line of the job file.
absl::Status AtField(std::string_view field, absl::Status status);

template <typename... Parts>
absl::Status BadField(std::string_view field, const Parts&... parts) {
  return AtField(field, BadInput(parts...));
}

// Blames the user for an error, such as a file that they named and that cannot be opened.
template <typename T>
absl::StatusOr<T> AsBadInput(absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return BadInput(result.status().message());
}

// Empty if `status` is not marked.
std::string FieldOf(const absl::Status& status);

// Puts "CONTEXT: " before the message of an error.
absl::Status Annotate(std::string_view context, const absl::Status& status);

// The status for the exception that is being handled, in the first line of its own words.
absl::Status ExplainException();

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_STATUS_H_
