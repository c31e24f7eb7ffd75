#ifndef GRADMESH_COMMON_COMPILER_IR_SIZES_H_
#define GRADMESH_COMMON_COMPILER_IR_SIZES_H_

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/compiler/ir/shape.h"

// Evaluates the expressions of dynamic dimensions (v1::Dimension) and of shape guards
// (v1::Condition). They come from users' files, so any text is safe to pass: an expression that is
// malformed, is too long or overflows counts as one that cannot be evaluated.
namespace gradmesh {

// Returns `dim` with each name replaced by its entry in `names`, and with the size that results.
// Returns `dim` unchanged if it has an unknown name or cannot be evaluated.
Dim Substituted(const Dim& dim, const std::map<std::string, Dim>& names);

// Returns whether a condition is true for these sizes. One that cannot be evaluated is false.
bool Holds(std::string_view condition, const std::map<std::string, Dim>& names);

// Returns the distinct names of sizes in an expression, or none if it is too long to evaluate.
std::vector<std::string> NamesIn(std::string_view expression);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_SIZES_H_
