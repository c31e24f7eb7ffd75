#ifndef GRADMESH_COMMON_COMPILER_IR_SIZES_H_
#define GRADMESH_COMMON_COMPILER_IR_SIZES_H_

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/compiler/ir/shape.h"

namespace gradmesh {

// A dimension with its names replaced by what they stand for, and so with its size. One that has
// another name, or that is no expression, stays as it is.
Dim Substituted(const Dim& dim, const std::map<std::string, Dim>& names);

// Whether the expression of a v1::Condition is true for these sizes. One that cannot be evaluated
// is false.
bool Holds(std::string_view condition, const std::map<std::string, Dim>& names);

// The distinct names of sizes in an expression. One that is too long to be evaluated has none.
std::vector<std::string> NamesIn(std::string_view expression);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_SIZES_H_
