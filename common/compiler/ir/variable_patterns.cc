#include "common/compiler/ir/variable_patterns.h"

#include <algorithm>
#include <vector>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/variable_names.h"

namespace gradmesh {

bool VariablePattern::Matches(const v1::Variable& variable) const {
  return std::ranges::any_of(NamesOf(variable), [&](const std::string& name) {
    return extent_ == kWholeName ? RE2::FullMatch(name, regex_) : RE2::PartialMatch(name, regex_);
  });
}

absl::Status VariablePattern::CheckMatchesAny(const v1::Program& program) const {
  std::vector<std::string> names;
  for (const v1::Variable& variable : program.variables()) {
    if (Matches(variable)) return absl::OkStatus();
    std::ranges::copy(NamesOf(variable), std::back_inserter(names));
  }
  return BadInput(Quoted(regex_.pattern()), " matches no ",
                  extent_ == kWholeName ? "variable's whole name" : "part of any variable's name",
                  "; ", Suggest(regex_.pattern(), names));
}

}  // namespace gradmesh
