#ifndef GRADMESH_COMMON_COMPILER_LAYERS_LAYER_CALL_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_LAYER_CALL_H_

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/box.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// A LayerCall is what the functions in layers.h work with: the inputs of one use of a layer, and
// the means to check them and to add the layer's variables.
//
// Errors are INVALID_ARGUMENT. They call the layer "it", because AddLayers puts its name first. The
// builder, both layers and `states` must outlive the call.
class LayerCall {
 public:
  // `use` names the inputs. `owner` has the variables; it is another layer only under `reuse`.
  LayerCall(GraphBuilder& graph, const v1::Layer& use, const v1::Layer& owner,
            std::vector<GraphValue> inputs, std::vector<GraphValue> initial_state,
            std::map<std::string, GraphValue>& states)
      : graph_(graph),
        use_(use),
        owner_(owner),
        inputs_(std::move(inputs)),
        initial_state_(std::move(initial_state)),
        states_(states) {}

  LayerCall WithInput(GraphValue input) const {
    return {graph_, use_, owner_, {std::move(input)}, {}, states_};
  }

  GraphBuilder& graph() const { return graph_; }
  const std::vector<GraphValue>& inputs() const { return inputs_; }
  const std::vector<GraphValue>& initial_state() const { return initial_state_; }
  bool trainable() const { return owner_.trainable(); }

  // Lets later layers read a recurrent state under the name LAYER.`name`.
  void PublishState(std::string_view name, const GraphValue& state) const;

  absl::Status ExpectInputs(int least, int most) const;
  // Returns input `index` cast to float32. It must be dense, with at least `least_rank` dimensions.
  absl::StatusOr<GraphValue> Floats(int index, int least_rank = 1) const;
  // These do as Floats does, for a layer that takes one input, and for one that takes two or more.
  absl::StatusOr<GraphValue> OnlyInput(int least_rank = 1) const;
  absl::StatusOr<std::vector<GraphValue>> MergedInputs() const;
  // Does as OnlyInput does, for an input with channels last and 1 or 2 spatial `axes`.
  absl::StatusOr<GraphValue> SpatialInput(int axes) const;
  // Returns the only input without a cast, for a layer that just moves values, which may be ids.
  absl::StatusOr<GraphValue> OnlyInputAsItIs() const;

  // Returns text such as `"u" with shape [B, 8]`, for an error message.
  std::string DescribeInput(int index) const;
  // Makes an axis of input `index` non-negative. Refuses the batch axis and one out of range.
  absl::StatusOr<int> Axis(int index, int axis) const;
  // Does as Axis does for several axes, and returns them in increasing order without repeats.
  absl::StatusOr<std::vector<int>> Axes(int index, std::span<const int32_t> axes) const;

  // Returns the size of one dimension of input `index`. Refuses a size that varies between rows.
  absl::StatusOr<int64_t> FixedSize(int index, int axis) const;
  // Warns that the layer drops its input's mask, as it does in Keras, so that the masked steps
  // count. Does nothing if the input has no mask, or if its padding is masked anyway.
  void WarnIfMasked() const;
  // Adds the penalty of an `activity_regularizer` on the layer's output to the training loss.
  void AddActivityPenalty(const GraphValue& output, const v1::Regularizer& regularizer) const;

  struct WeightOptions {
    const v1::Initializer& initializer;
    const v1::Regularizer& regularizer = v1::Regularizer::default_instance();
    bool trainable = true;
    // If not 0, this many leading dimensions make the fan-in and the rest the fan-out.
    int input_dimensions = 0;
    Range ones;  // These elements start at 1, whatever the initializer says.
  };

  // Adds the variable LAYER/`name`. Under `reuse`, returns the existing one, whose shape must fit.
  absl::StatusOr<GraphValue> Weight(std::string_view name, const std::vector<int64_t>& shape,
                                    const WeightOptions& options) const;
  // Does as Weight does if the variable is `wanted`, and otherwise returns nothing.
  absl::StatusOr<std::optional<GraphValue>> WeightIf(bool wanted, std::string_view name,
                                                     const std::vector<int64_t>& shape,
                                                     const WeightOptions& options) const;
  // Does as Weight does for a variable that is not trained, and that the job's weights must hold.
  absl::StatusOr<GraphValue> LoadedVariable(std::string_view name,
                                            const std::vector<int64_t>& shape) const;

 private:
  absl::Status ExpectDense(int index) const;
  // Gives `variable` its name, type and shape, and adds it.
  absl::StatusOr<GraphValue> AddVariable(std::string_view name, const std::vector<int64_t>& shape,
                                         v1::Variable variable) const;

  GraphBuilder& graph_;
  const v1::Layer& use_;
  const v1::Layer& owner_;
  const std::vector<GraphValue> inputs_;
  const std::vector<GraphValue> initial_state_;
  std::map<std::string, GraphValue>& states_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_LAYER_CALL_H_
