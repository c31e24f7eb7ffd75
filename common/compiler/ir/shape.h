#ifndef GRADMESH_COMMON_COMPILER_IR_SHAPE_H_
#define GRADMESH_COMMON_COMPILER_IR_SHAPE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "gradmesh/v1/program.pb.h"

// These types hold the shape of a value while a graph is built. A dimension may be dynamic.
namespace gradmesh {

// This symbol stands for the batch size.
inline constexpr std::string_view kRowsSymbol = "B";

// A Dim is a v1::Dimension as a plain value. Dynamic ones are equal if their symbols are the same
// text, whatever their sizes.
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
// Also sets the value's batch dimension, if it has none and the shape shows one.
void SetShape(const Shape& shape, v1::Value& value);

// `axis` may count from the end.
Shape WithoutAxis(Shape shape, int axis);
Shape WithLast(Shape shape, Dim last);
Shape Appended(Shape shape, Dim last);

// Returns text such as "[B, 8]".
std::string FormatShape(const Shape& shape);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_SHAPE_H_
