#ifndef GRADMESH_COMMON_COMPILER_LAYERS_TENSORS_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_TENSORS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "common/compiler/ir/graph_builder.h"

// Several layers share these small computations on the values of a graph.
namespace gradmesh::layers {

// Returns a float32 constant with these elements in row-major order. The default is a vector.
GraphValue ConstantTensor(GraphBuilder& graph, std::span<const double> values,
                          const std::vector<int64_t>& shape = {});

// Returns the shape that NumPy's broadcasting gives, or nothing if the two do not fit.
std::optional<Shape> BroadcastShape(const Shape& a, const Shape& b);

// Applies an elementwise operator to `x` and an argument that broadcasts to the shape of `x`. The
// result keeps the mask of `x`.
GraphValue Combined(GraphBuilder& graph, std::string_view op, const GraphValue& x,
                    const Arg& other);

// Returns the sizes of `x` as they are when the graph runs. A model may be applied to other
// lengths than those of its training.
std::vector<Arg> SizesOf(GraphBuilder& graph, const GraphValue& x);

GraphValue Permuted(GraphBuilder& graph, const GraphValue& x, const std::vector<int>& order);

// Divides `x` by its L2 norm over these axes, or by `least_norm` where that is larger. The axes
// must not be negative.
GraphValue UnitVectors(GraphBuilder& graph, const GraphValue& x, const std::vector<int>& axes,
                       double least_norm);

}  // namespace gradmesh::layers

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_TENSORS_H_
