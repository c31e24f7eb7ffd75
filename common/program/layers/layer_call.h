#ifndef GRADMESH_COMMON_PROGRAM_LAYERS_LAYER_CALL_H_
#define GRADMESH_COMMON_PROGRAM_LAYERS_LAYER_CALL_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/program/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// One use of a layer: its inputs, and the means to add its variables and nodes.
class LayerCall {
 public:
  LayerCall(GraphBuilder& graph, const v1::Layer& layer, std::vector<Term> inputs)
      : graph_(graph), layer_(layer), inputs_(std::move(inputs)) {}

  GraphBuilder& graph() const { return graph_; }
  const std::vector<Term>& inputs() const { return inputs_; }

  absl::Status ExpectInputs(int least, int most) const;
  // Input `index` as a dense float tensor of at least `least_rank` dimensions.
  absl::StatusOr<Term> Floats(int index, int least_rank = 1) const;
  // The same for a layer that takes one input, and for one that takes two or more.
  absl::StatusOr<Term> OnlyInput(int least_rank = 1) const;
  absl::StatusOr<std::vector<Term>> MergedInputs() const;

  // `"u" with shape [B, 8]`
  std::string DescribeInput(int index) const;
  // Turns an axis of input `index`, which may count from the end, into one after the rows.
  absl::StatusOr<int> Axis(int index, int axis) const;

  // Adds the variable LAYER/`name`.
  absl::StatusOr<Term> Weight(std::string_view name, const std::vector<int64_t>& shape,
                              const v1::Initializer& initializer,
                              const v1::Regularizer& regularizer = {}) const;

 private:
  GraphBuilder& graph_;
  const v1::Layer& layer_;
  const std::vector<Term> inputs_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_PROGRAM_LAYERS_LAYER_CALL_H_
