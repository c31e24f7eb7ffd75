#ifndef GRADMESH_COMMON_COMPILER_LAYERS_INITIALIZERS_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_INITIALIZERS_H_

#include <cstdint>
#include <span>

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Translates a Keras initializer into the Fill of a variable. The shape gives its fan-in and
// fan-out.
v1::Fill FillOf(const v1::Initializer& initializer, std::span<const int64_t> shape);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_INITIALIZERS_H_
