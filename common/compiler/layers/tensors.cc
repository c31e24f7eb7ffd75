#include "common/compiler/layers/tensors.h"

#include <algorithm>

namespace gradmesh::layers {

GraphValue ConstantTensor(GraphBuilder& graph, std::span<const double> values,
                          const std::vector<int64_t>& shape) {
  GraphValue flat =
      graph.Call("gradmesh.constant", {{"values", std::vector(values.begin(), values.end())}},
                 {Dim(std::ssize(values))});
  if (shape.size() < 2) return flat;
  return graph.Op("aten.reshape.default", {flat, shape}, Shape(shape.begin(), shape.end()));
}

std::optional<Shape> BroadcastShape(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return BroadcastShape(b, a);
  Shape shape = a;
  for (size_t d = 0; d < b.size(); ++d) {
    Dim& dim = shape[a.size() - b.size() + d];
    if (dim == 1) dim = b[d];
    if (b[d] != dim && b[d] != 1) return std::nullopt;
  }
  return shape;
}

GraphValue Combined(GraphBuilder& graph, std::string_view op, const GraphValue& x,
                    const Arg& other) {
  GraphValue y = graph.Op(op, {x, other}, x.shape);
  y.mask = x.mask;
  return y;
}

std::vector<Arg> SizesOf(GraphBuilder& graph, const GraphValue& x) {
  std::vector<Arg> sizes;
  sizes.reserve(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) sizes.emplace_back(graph.Size(x, axis));
  return sizes;
}

GraphValue Permuted(GraphBuilder& graph, const GraphValue& x, const std::vector<int>& order) {
  if (std::ranges::is_sorted(order)) return x;
  Shape shape;
  for (const int axis : order) shape.push_back(x.shape[axis]);
  return graph.Op("aten.permute.default", {x, order}, shape, x.type);
}

GraphValue UnitVectors(GraphBuilder& graph, const GraphValue& x, const std::vector<int>& axes,
                       double least_norm) {
  Shape shape = x.shape;
  for (const int axis : axes) shape[axis] = 1;
  const GraphValue norm = graph.Op("aten.linalg_vector_norm.default", {x, 2, axes, true}, shape);
  return Combined(graph, "aten.div.Tensor", x,
                  Combined(graph, "aten.clamp_min.default", norm, least_norm));
}

}  // namespace gradmesh::layers
