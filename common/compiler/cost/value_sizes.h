#ifndef GRADMESH_COMMON_COMPILER_COST_VALUE_SIZES_H_
#define GRADMESH_COMMON_COMPILER_COST_VALUE_SIZES_H_

#include <algorithm>
#include <cstdint>

#include "common/compiler/ir/analysis.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// A count of elements or bytes, as a function of the rows that a rank runs at once. With it, the
// planner walks a graph once and can then try every micro-batch size.
struct SizeByRows {
  double At(int64_t rows) const { return fixed + per_row * static_cast<double>(rows); }

  SizeByRows operator*(double factor) const { return {fixed * factor, per_row * factor}; }
  SizeByRows operator+(SizeByRows other) const {
    return {fixed + other.fixed, per_row + other.per_row};
  }
  void operator+=(SizeByRows other) { *this = *this + other; }

  double fixed = 0;
  double per_row = 0;
};

// Gives the sizes that a graph's values have on one rank, after Specialize (lowering.h). It assumes
// the longest rows of the data. The arguments must outlive it.
class ValueSizes {
 public:
  ValueSizes(const v1::Graph& graph, const v1::DataSummary& data, const v1::Mesh& mesh)
      : graph_(graph), data_(data), model_ranks_(mesh.model()) {}

  SizeByRows Elements(int id) const {
    const v1::Value& value = graph_.values(id);
    if (value.form() == v1::Value::SPARSE) {
      const auto feature = data_.features().find(value.feature());
      if (feature == data_.features().end()) return {};
      return {.per_row = static_cast<double>(feature->second.train_values()) / data_.train_rows()};
    }
    double elements = value.has_group_rows() ? model_ranks_ : 1;
    for (const v1::Dimension& dim : value.shape()) elements *= std::max<int64_t>(1, dim.size());
    if (value.has_split_dimension()) elements /= model_ranks_;
    return value.has_row_dimension() ? SizeByRows{.per_row = elements}
                                     : SizeByRows{.fixed = elements};
  }

  SizeByRows Bytes(int id) const {
    return Elements(id) * static_cast<double>(ElementBytes(graph_.values(id).type()));
  }

 private:
  const v1::Graph& graph_;
  const v1::DataSummary& data_;
  const int model_ranks_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_COST_VALUE_SIZES_H_
