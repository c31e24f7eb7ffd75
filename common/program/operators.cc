#include "common/program/operators.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_split.h"
#include "common/program/aten_operators.inc"

namespace gradmesh::ops {

bool NameIsIn(std::string_view op, std::string_view names) {
  const std::vector<std::string_view> parts = absl::StrSplit(op, '.');
  if (parts.size() != 3 || parts[0] != "aten") return false;
  const auto list = absl::StrSplit(names, absl::ByAnyChar(" \n"), absl::SkipEmpty());
  return std::find(list.begin(), list.end(), parts[1]) != list.end();
}

bool IsElementwise(std::string_view op) {
  return op == kDropout ||
         NameIsIn(op,
                  "add celu elu exp gelu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid "
                  "mish mul pow relu relu6 selu sigmoid silu softplus sub tanh");
}

bool IsAllowedAten(std::string_view op) { return NameIsIn(op, kAtenOperators); }

}  // namespace gradmesh::ops
