#ifndef GRADMESH_COMMON_COMPILER_IR_SHAPE_H_
#define GRADMESH_COMMON_COMPILER_IR_SHAPE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

inline constexpr std::string_view kRowsSymbol = "B";

// See v1::Dimension.
struct Dim {
  Dim(int64_t size, std::string symbol = "")  // NOLINT(google-explicit-constructor)
      : size(size), symbol(std::move(symbol)) {}

  static Dim Rows() { return {1, std::string(kRowsSymbol)}; }

  bool varies() const { return !symbol.empty(); }
  std::string ToString() const { return varies() ? symbol : std::to_string(size); }
  Dim Times(const Dim& other) const {
    return {size * other.size,
            varies() || other.varies() ? ToString() + "*" + other.ToString() : ""};
  }
  bool operator==(const Dim& other) const {
    return symbol == other.symbol && (varies() || size == other.size);
  }

  int64_t size;
  std::string symbol;
};

using Shape = std::vector<Dim>;

Shape ShapeOf(const v1::Value& value);
void SetShape(const Shape& shape, v1::Value& value);

// `axis` may count from the end.
Shape WithoutAxis(Shape shape, int axis);
Shape WithLast(Shape shape, Dim last);
Shape Appended(Shape shape, Dim last);

// "[B, 8]"
std::string FormatShape(const Shape& shape);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_SHAPE_H_
