#ifndef GRADMESH_COMMON_COMPILER_IR_VARIABLE_PATTERNS_H_
#define GRADMESH_COMMON_COMPILER_IR_VARIABLE_PATTERNS_H_

#include <string>

#include "absl/status/status.h"
#include "gradmesh/v1/program.pb.h"
#include "re2/re2.h"

namespace gradmesh {

// A job's regular expression over the names of variables. A tied variable has several names, and
// matches if any of them does.
class VariablePattern {
 public:
  enum Extent { kWholeName, kAnyPart };

  VariablePattern(const std::string& expression, Extent extent)
      : regex_(expression), extent_(extent) {}

  bool Matches(const v1::Variable& variable) const;
  // INVALID_ARGUMENT, with the nearest names, unless some variable matches.
  absl::Status CheckMatchesAny(const v1::Program& program) const;

 private:
  const RE2 regex_;
  const Extent extent_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_VARIABLE_PATTERNS_H_
