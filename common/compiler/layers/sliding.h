#ifndef GRADMESH_COMMON_COMPILER_LAYERS_SLIDING_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_SLIDING_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/compiler/ir/graph_builder.h"

// Convolution and pooling share this code, which slides a window over rows of different lengths.
namespace gradmesh::layers {

using Sizes = std::vector<int64_t>;

// Describes how a window moves over its input. `padding` is "valid", "same" or "causal".
struct SlidingWindow {
  Sizes window;
  Sizes strides;
  std::string padding;
};

// A Slider adds the convolution or pooling itself, with these strides and a result of this shape.
using Slider = absl::FunctionRef<GraphValue(const Sizes& strides, const Shape& shape)>;

// Runs `slide` so that each row of `x` gets the windows that it would get alone, and makes the
// lengths of the result known. The slider must leave the padding of `x` out of each window.
GraphValue Slide(GraphBuilder& graph, const GraphValue& x, const SlidingWindow& sliding,
                 const Shape& shape, Slider slide);

}  // namespace gradmesh::layers

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_SLIDING_H_
