#include "common/base/status.h"

#include <cstring>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"

namespace gradmesh {
namespace {

constexpr std::string_view kFieldPayload = "gradmesh/field";
constexpr std::string_view kOutagePayload = "gradmesh/outage";
constexpr std::string_view kErrnoPayload = "gradmesh/errno";

}  // namespace

absl::Status AtField(std::string_view field, absl::Status status) {
  if (!field.empty() && FieldOf(status).empty()) {
    status.SetPayload(kFieldPayload, absl::Cord(field));
  }
  return status;
}

std::string FieldOf(const absl::Status& status) {
  return std::string(status.GetPayload(kFieldPayload).value_or(absl::Cord()));
}

absl::Status OutageError(std::string_view message) {
  absl::Status status = absl::UnavailableError(message);
  status.SetPayload(kOutagePayload, absl::Cord());
  return status;
}

bool IsOutage(const absl::Status& status) { return status.GetPayload(kOutagePayload).has_value(); }

absl::Status SystemError(int error, std::string_view what) {
  absl::Status status = absl::UnavailableError(absl::StrCat(what, ": ", std::strerror(error)));
  status.SetPayload(kErrnoPayload, absl::Cord(absl::StrCat(error)));
  return status;
}

int ErrnoOf(const absl::Status& status) {
  const std::string number(status.GetPayload(kErrnoPayload).value_or(absl::Cord()));
  int error = 0;
  return absl::SimpleAtoi(number, &error) ? error : 0;
}

absl::Status WithMessage(const absl::Status& status, std::string_view message) {
  absl::Status changed(status.code(), message);
  status.ForEachPayload(
      [&](std::string_view mark, const absl::Cord& value) { changed.SetPayload(mark, value); });
  return changed;
}

absl::Status Annotate(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return WithMessage(status, absl::StrCat(context, ": ", status.message()));
}

absl::Status ExplainException() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of host memory");
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    return absl::InternalError(text.substr(0, text.find('\n')));
  }
}

}  // namespace gradmesh
