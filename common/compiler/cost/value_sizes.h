#ifndef GRADMESH_COMMON_COMPILER_COST_VALUE_SIZES_H_
#define GRADMESH_COMMON_COMPILER_COST_VALUE_SIZES_H_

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
// the longest rows of the data. A global value has a fixed size, which is that for a batch of
// `step_rows` rows. The arguments must outlive the object.
class ValueSizes {
 public:
  ValueSizes(const v1::Graph& graph, const v1::DataSummary& data, const v1::Mesh& mesh,
             int64_t step_rows)
      : graph_(graph), data_(data), model_ranks_(mesh.model()), step_rows_(step_rows) {}

  int64_t step_rows() const { return step_rows_; }
  SizeByRows Elements(int id) const;
  SizeByRows Bytes(int id) const {
    return Elements(id) * static_cast<double>(ElementBytes(graph_.values(id).type()));
  }

 private:
  int64_t InGlobalBatch(const v1::Dimension& dimension) const;

  const v1::Graph& graph_;
  const v1::DataSummary& data_;
  const int model_ranks_;
  const int64_t step_rows_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_COST_VALUE_SIZES_H_
