#include "common/program/operators.h"

#include <set>
#include <vector>

#include "absl/strings/str_split.h"
#include "common/program/aten_operators.inc"

namespace gradmesh::ops {

bool IsAllowedAten(std::string_view op) {
  static const auto* const allowed = new std::set<std::string_view>(
      absl::StrSplit(kAtenOperators, absl::ByAnyChar(" \n"), absl::SkipEmpty()));
  const std::vector<std::string_view> parts = absl::StrSplit(op, '.');
  return parts.size() == 3 && parts[0] == "aten" && allowed->contains(parts[1]);
}

}  // namespace gradmesh::ops
