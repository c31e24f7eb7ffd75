#ifndef GRADMESH_COMMON_COMPILER_IR_VERIFY_H_
#define GRADMESH_COMMON_COMPILER_IR_VERIFY_H_

#include "absl/status/status.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Checks the structure of a Program that comes from a file, so that later code can rely on it:
// indices are in range, each value is set once and before its use, and the registry allows each
// operator. It does not check that the shapes fit the operators. The caller adds the file's name to
// an error.
absl::Status VerifyProgram(const v1::Program& program);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_VERIFY_H_
