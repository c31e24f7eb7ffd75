#ifndef GRADMESH_COMMON_COMPILER_IR_VERIFY_H_
#define GRADMESH_COMMON_COMPILER_IR_VERIFY_H_

#include "absl/status/status.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Checks the structure of a Program that comes from a file, so that later code can rely on it:
// references are in range, values are set once and before their use, and operators are allowed.
absl::Status VerifyProgram(const v1::Program& program);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_VERIFY_H_
