// Helpers for absl::Status, by which all of gradmesh reports errors. Beside its code and message, a
// status can name the field of the job that caused it.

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
// Assigns the value of a StatusOr to `target`, which may be a declaration, or returns its error.
#define GM_ASSIGN_OR_RETURN(target, ...) \
  GM_ASSIGN_OR_RETURN_NAMED(GM_CONCAT(gm_result_, __LINE__), target, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

namespace gradmesh {

// Returns INVALID_ARGUMENT, which throughout gradmesh means that the user's job or data is at
// fault.
template <typename... Parts>
absl::Status BadInput(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Marks `status` as the fault of one field of the JobSpec, such as "model.layers[2].dense", unless
// it is marked already. The client turns the field into a line of the job file.
absl::Status AtField(std::string_view field, absl::Status status);

template <typename... Parts>
absl::Status BadField(std::string_view field, const Parts&... parts) {
  return AtField(field, BadInput(parts...));
}

// Returns an outage: UNAVAILABLE for storage that cannot be reached for now. It says nothing about
// whether a file exists, and the same call may succeed later.
absl::Status OutageError(std::string_view message);
bool IsOutage(const absl::Status& status);

// Returns "WHAT: " and the text of an errno, as UNAVAILABLE. The second form joins WHAT from parts,
// so that the caller allocates nothing before it reads errno.
absl::Status SystemError(int error, std::string_view what);
template <typename... Parts>
absl::Status SystemError(int error, std::string_view first, const Parts&... rest) {
  return SystemError(error, std::string_view(absl::StrCat(first, rest...)));
}
// Returns the errno of a SystemError, and 0 for any other status.
int ErrnoOf(const absl::Status& status);

// Turns any error but an outage into INVALID_ARGUMENT, as when a file that the user named cannot be
// opened.
template <typename T>
absl::StatusOr<T> AsBadInput(absl::StatusOr<T> result) {
  if (result.ok() || IsOutage(result.status())) return result;
  return BadInput(result.status().message());
}

// Returns the field that `status` is marked with, or an empty string.
std::string FieldOf(const absl::Status& status);

// Gives an error another message, and keeps its code and its marks.
absl::Status WithMessage(const absl::Status& status, std::string_view message);

// Puts "CONTEXT: " before the message of an error.
absl::Status Annotate(std::string_view context, const absl::Status& status);

// Converts the exception that is being handled to a status, keeping the first line of its message.
// Call this only inside a catch block.
absl::Status ExplainException();

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_STATUS_H_
