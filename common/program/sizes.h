#ifndef GRADMESH_COMMON_PROGRAM_SIZES_H_
#define GRADMESH_COMMON_PROGRAM_SIZES_H_

#include <map>
#include <string>

#include "common/program/shape.h"

namespace gradmesh {

// A dimension with its names replaced by what they stand for, and so with its size. One that has
// another name, or that is no expression, stays as it is.
Dim Substituted(const Dim& dim, const std::map<std::string, Dim>& names);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_PROGRAM_SIZES_H_
