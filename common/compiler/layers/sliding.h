#ifndef GRADMESH_COMMON_COMPILER_LAYERS_SLIDING_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_SLIDING_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/compiler/ir/graph_builder.h"

namespace gradmesh::layers {

using Sizes = std::vector<int64_t>;

// How a convolution or a pooling moves over its input.
struct Sliding {
  Sizes window;
  Sizes strides;
  std::string padding;
};

// Adds the operator itself, with these strides and a result of this shape.
using Slider = absl::FunctionRef<Term(const Sizes& strides, const Shape& shape)>;

// Runs `slide` so that each row of `x` gets the windows that it would get alone, and makes the
// lengths of the result known. The slider must leave the padding of `x` out of each window.
Term Slide(GraphBuilder& graph, const Term& x, const Sliding& sliding, const Shape& shape,
           Slider slide);

}  // namespace gradmesh::layers

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_SLIDING_H_
