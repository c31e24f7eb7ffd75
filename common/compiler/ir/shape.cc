#include "common/compiler/ir/shape.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace gradmesh {

Shape ShapeOf(const v1::Value& value) {
  Shape shape;
  for (const v1::Dimension& dim : value.shape()) shape.emplace_back(dim.size(), dim.symbol());
  return shape;
}

void SetShape(const Shape& shape, v1::Value& value) {
  value.clear_shape();
  for (const Dim& dim : shape) {
    const bool has_rows = dim == Dim::Rows() || dim.symbol.starts_with("B*");
    if (has_rows && !value.has_row_dimension()) {
      value.set_row_dimension(value.shape_size());
    }
    v1::Dimension& stored = *value.add_shape();
    stored.set_size(dim.size);
    stored.set_symbol(dim.symbol);
  }
}

Shape WithoutAxis(Shape shape, int axis) {
  shape.erase((axis < 0 ? shape.end() : shape.begin()) + axis);
  return shape;
}

Shape WithLast(Shape shape, Dim last) {
  shape.back() = std::move(last);
  return shape;
}

Shape Appended(Shape shape, Dim last) {
  shape.push_back(std::move(last));
  return shape;
}

std::string FormatShape(const Shape& shape) {
  const auto format = [](std::string* out, const Dim& dim) { *out += dim.ToString(); };
  return absl::StrCat("[", absl::StrJoin(shape, ", ", format), "]");
}

}  // namespace gradmesh
