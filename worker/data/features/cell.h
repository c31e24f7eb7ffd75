#ifndef GRADMESH_WORKER_DATA_FEATURES_CELL_H_
#define GRADMESH_WORKER_DATA_FEATURES_CELL_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "arrow/type_fwd.h"

namespace gradmesh::data {

// One value of an Arrow array. Errors say what was found and what was expected, but not where.
class Cell {
 public:
  struct List;

  Cell(const arrow::Array& array, int64_t index) : array_(&array), index_(index) {}

  // Finite, and within the range of float32.
  absl::StatusOr<double> Number() const;
  absl::StatusOr<int64_t> Integer() const;
  // Without the spaces around it; empty if the value is missing. It may point into `scratch`.
  absl::StatusOr<std::string_view> Text(std::string& scratch) const;

  std::optional<List> AsList() const;
  // Nothing unless this is an object that has the member.
  std::optional<Cell> Member(const std::string& name) const;

  absl::Status Unexpected(std::string_view expected) const;

 private:
  std::optional<std::string_view> AsText() const;

  const arrow::Array* array_;
  int64_t index_;
};

struct Cell::List {
  Cell operator[](int64_t i) const { return {*items, first + i}; }

  const arrow::Array* items;
  int64_t first;
  int64_t size;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_CELL_H_
