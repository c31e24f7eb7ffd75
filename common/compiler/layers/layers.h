#ifndef GRADMESH_COMMON_COMPILER_LAYERS_LAYERS_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_LAYERS_H_

#include "absl/status/statusor.h"
#include "common/compiler/layers/layer_call.h"

// These functions implement the Keras layers that a job may list. Each one checks the layer's
// inputs, adds its variables and nodes, and returns its output, or else INVALID_ARGUMENT. A new
// layer needs its options in layers.proto, a function here and a case in layer_list.cc. If it
// combines positions, it must also follow padding.h.
namespace gradmesh::layers {

// The basic layers are in core.cc.
absl::StatusOr<GraphValue> Dense(const LayerCall& call, const v1::Layer::Dense& options);
absl::StatusOr<GraphValue> Embedding(const LayerCall& call, const v1::Layer::Embedding& options);
absl::StatusOr<GraphValue> Dropout(const LayerCall& call, const v1::Layer::Dropout& options);
absl::StatusOr<GraphValue> Activation(const LayerCall& call, const v1::Layer::Activation& options);
absl::StatusOr<GraphValue> Flatten(const LayerCall& call);
absl::StatusOr<GraphValue> Reshape(const LayerCall& call, const v1::Layer::Reshape& options);

// The layers that merge several inputs are in merge.cc.
absl::StatusOr<GraphValue> Add(const LayerCall& call);
absl::StatusOr<GraphValue> Multiply(const LayerCall& call);
absl::StatusOr<GraphValue> Concatenate(const LayerCall& call,
                                       const v1::Layer::Concatenate& options);
absl::StatusOr<GraphValue> Dot(const LayerCall& call, const v1::Layer::Dot& options);

// The recurrent layers are in recurrent.cc. `cell` is "lstm" or "gru".
absl::StatusOr<GraphValue> Recurrent(const LayerCall& call, const std::string& cell,
                                     const v1::Layer::Recurrent& options);
absl::StatusOr<GraphValue> Bidirectional(const LayerCall& call,
                                         const v1::Layer::Bidirectional& options);

// Convolution and pooling are in spatial.cc. `axes` is 1 or 2, and `method` is "max" or "average".
absl::StatusOr<GraphValue> Convolution(const LayerCall& call, int axes,
                                       const v1::Layer::Convolution& options);
absl::StatusOr<GraphValue> Pooling(const LayerCall& call, int axes, const std::string& method,
                                   const v1::Layer::Pooling& options);
absl::StatusOr<GraphValue> GlobalPooling(const LayerCall& call, int axes, const std::string& method,
                                         const v1::Layer::GlobalPooling& options);

// The normalization layers are in normalization.cc.
absl::StatusOr<GraphValue> BatchNormalization(const LayerCall& call,
                                              const v1::Layer::BatchNormalization& options);
absl::StatusOr<GraphValue> LayerNormalization(const LayerCall& call,
                                              const v1::Layer::LayerNormalization& options);

// The transformer layers are in attention.cc.
absl::StatusOr<GraphValue> Attention(const LayerCall& call, const v1::Layer::Attention& options);
absl::StatusOr<GraphValue> PositionEmbedding(const LayerCall& call,
                                             const v1::Layer::PositionEmbedding& options);

}  // namespace gradmesh::layers

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_LAYERS_H_
