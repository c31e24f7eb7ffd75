#ifndef GRADMESH_COMMON_COMPILER_LAYERS_LAYER_CALL_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_LAYER_CALL_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/box.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// One use of a layer: its inputs, and the means to add its variables and nodes.
class LayerCall {
 public:
  // `use` names the inputs. `owner` has the variables; it is another layer only under `reuse`.
  LayerCall(GraphBuilder& graph, const v1::Layer& use, const v1::Layer& owner,
            std::vector<Term> inputs, std::vector<Term> initial_state,
            std::map<std::string, Term>& states)
      : graph_(graph),
        use_(use),
        owner_(owner),
        inputs_(std::move(inputs)),
        initial_state_(std::move(initial_state)),
        states_(states) {}

  LayerCall WithInput(Term input) const {
    return {graph_, use_, owner_, {std::move(input)}, {}, states_};
  }

  GraphBuilder& graph() const { return graph_; }
  const std::vector<Term>& inputs() const { return inputs_; }
  const std::vector<Term>& initial_state() const { return initial_state_; }
  bool trainable() const { return owner_.trainable(); }

  // Lets later layers read `state` as LAYER.`name`.
  void OfferState(std::string_view name, const Term& state) const;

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

  // The size of one dimension of input `index`, which must be the same for all rows.
  absl::StatusOr<int64_t> FixedSize(int index, int axis) const;
  // For a layer that drops the mask of `mask_zero`, as in Keras, so that zeros in the data count.
  void WarnIfMasked() const;
  // Adds a penalty on the layer's output to what training minimises.
  void AddActivityPenalty(const Term& output, const v1::Regularizer& regularizer) const;

  struct WeightOptions {
    const v1::Initializer& initializer;
    const v1::Regularizer& regularizer = v1::Regularizer::default_instance();
    bool trainable = true;
    // If set, this many dimensions are inputs and the rest outputs, with no receptive field.
    int input_dimensions = 0;
    Range ones;  // Elements that start at 1, whatever the initializer says.
  };

  // The variable LAYER/`name`.
  absl::StatusOr<Term> Weight(std::string_view name, const std::vector<int64_t>& shape,
                              const WeightOptions& options) const;
  // The same, or nothing if it is not `wanted`.
  absl::StatusOr<std::optional<Term>> WeightIf(bool wanted, std::string_view name,
                                               const std::vector<int64_t>& shape,
                                               const WeightOptions& options) const;

 private:
  GraphBuilder& graph_;
  const v1::Layer& use_;
  const v1::Layer& owner_;
  const std::vector<Term> inputs_;
  const std::vector<Term> initial_state_;
  std::map<std::string, Term>& states_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_LAYER_CALL_H_
