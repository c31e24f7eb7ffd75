#include <algorithm>

#include "common/base/status.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"
#include "common/compiler/layers/tensors.h"

namespace gradmesh::layers {
namespace {

struct Affine {
  std::optional<GraphValue> gamma;
  std::optional<GraphValue> beta;
};

template <typename Options>
absl::StatusOr<Affine> AddAffine(const LayerCall& call, const Options& options,
                                 const std::vector<int64_t>& shape) {
  Affine affine;
  GM_ASSIGN_OR_RETURN(affine.gamma,
                      call.WeightIf(options.scale(), "gamma", shape,
                                    {options.gamma_initializer(), options.gamma_regularizer()}));
  GM_ASSIGN_OR_RETURN(affine.beta,
                      call.WeightIf(options.center(), "beta", shape,
                                    {options.beta_initializer(), options.beta_regularizer()}));
  return affine;
}

}  // namespace

absl::StatusOr<GraphValue> BatchNormalization(const LayerCall& call,
                                              const v1::Layer::BatchNormalization& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput(2));
  GM_ASSIGN_OR_RETURN(const int axis, call.Axis(0, options.axis()));
  GM_ASSIGN_OR_RETURN(const int64_t size, call.FixedSize(0, axis));
  GM_ASSIGN_OR_RETURN(const Affine affine, AddAffine(call, options, {size}));
  GM_ASSIGN_OR_RETURN(
      const GraphValue mean,
      call.Weight("moving_mean", {size},
                  {.initializer = options.moving_mean_initializer(), .trainable = false}));
  GM_ASSIGN_OR_RETURN(
      const GraphValue variance,
      call.Weight("moving_variance", {size},
                  {.initializer = options.moving_variance_initializer(), .trainable = false}));
  GraphValue y = call.graph().Call("gradmesh.batch_norm",
                                   {{"x", x},
                                    {"gamma", affine.gamma},
                                    {"beta", affine.beta},
                                    {"moving_mean", mean},
                                    {"moving_variance", variance},
                                    {"mask", padding::StepMask(call.graph(), x)},
                                    {"axis", axis},
                                    {"momentum", options.momentum()},
                                    {"epsilon", options.epsilon()},
                                    {"frozen", !call.trainable()},
                                    {"unbiased", false}},
                                   x.shape);
  y.mask = x.mask;
  return y;
}

absl::StatusOr<GraphValue> LayerNormalization(const LayerCall& call,
                                              const v1::Layer::LayerNormalization& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput(2));
  std::vector<bool> is_normalized(x.rank());
  for (const int given : options.axis()) {
    GM_ASSIGN_OR_RETURN(const int axis, call.Axis(0, given));
    is_normalized[axis] = true;
  }
  // aten.layer_norm normalizes the last axes, so the chosen axes are moved there and back.
  std::vector<int> order;
  std::vector<int> back(x.rank());
  std::vector<int64_t> sizes;
  for (const bool last : {false, true}) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (is_normalized[axis] != last) continue;
      back[axis] = static_cast<int>(order.size());
      order.push_back(axis);
      if (!last) continue;
      GM_ASSIGN_OR_RETURN(sizes.emplace_back(), call.FixedSize(0, axis));
    }
  }
  GM_ASSIGN_OR_RETURN(const Affine affine, AddAffine(call, options, sizes));
  const GraphValue moved = Permuted(graph, x, order);
  GraphValue y =
      Permuted(graph,
               graph.Op("aten.layer_norm.default",
                        {moved, sizes, affine.gamma, affine.beta, options.epsilon()}, moved.shape),
               back);
  y.mask = x.mask;
  return y;
}

absl::StatusOr<GraphValue> UnitNormalization(const LayerCall& call,
                                             const v1::Layer::UnitNormalization& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput(2));
  GM_ASSIGN_OR_RETURN(const std::vector<int> axes, call.Axes(0, options.axis()));
  const bool is_padded =
      std::ranges::any_of(axes, [&](int axis) { return padding::IsPadded(graph, x.shape[axis]); });
  return UnitVectors(graph, is_padded ? padding::Fill(graph, x, 0) : x, axes, 1e-12);
}

}  // namespace gradmesh::layers
