#ifndef GRADMESH_COMMON_COMPILER_IR_VARIABLE_PATTERNS_H_
#define GRADMESH_COMMON_COMPILER_IR_VARIABLE_PATTERNS_H_

#include <string>

#include "absl/status/status.h"
#include "gradmesh/v1/program.pb.h"
#include "re2/re2.h"

namespace gradmesh {

// A VariablePattern is a regular expression by which a job selects variables, as in an optimizer
// group or a layout map. A tied variable has several names, and matches if any of them does. An
// invalid expression matches nothing.
class VariablePattern {
 public:
  enum Extent { kWholeName, kAnyPart };

  VariablePattern(const std::string& expression, Extent extent)
      : regex_(expression), extent_(extent) {}

  bool Matches(const v1::Variable& variable) const;
  // Returns INVALID_ARGUMENT, and suggests the nearest names, if no variable matches.
  absl::Status CheckMatchesAny(const v1::Program& program) const;

 private:
  const RE2 regex_;
  const Extent extent_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_VARIABLE_PATTERNS_H_
