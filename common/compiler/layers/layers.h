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
absl::StatusOr<GraphValue> Activation(const LayerCall& call, const v1::Layer::Activation& options);
absl::StatusOr<GraphValue> Relu(const LayerCall& call, const v1::Layer::Relu& options);
absl::StatusOr<GraphValue> LeakyRelu(const LayerCall& call, const v1::Layer::LeakyRelu& options);

// The layers that learn nothing and prepare an input are in preprocessing.cc.
absl::StatusOr<GraphValue> Normalization(const LayerCall& call,
                                         const v1::Layer::Normalization& options);
absl::StatusOr<GraphValue> Rescaling(const LayerCall& call, const v1::Layer::Rescaling& options);
absl::StatusOr<GraphValue> Discretization(const LayerCall& call,
                                          const v1::Layer::Discretization& options);
absl::StatusOr<GraphValue> CategoryEncoding(const LayerCall& call,
                                            const v1::Layer::CategoryEncoding& options);
absl::StatusOr<GraphValue> Masking(const LayerCall& call, const v1::Layer::Masking& options);

// The random layers are in noise.cc. `axes` is 1 or 2.
absl::StatusOr<GraphValue> Dropout(const LayerCall& call, const v1::Layer::Dropout& options);
absl::StatusOr<GraphValue> SpatialDropout(const LayerCall& call, int axes,
                                          const v1::Layer::Dropout& options);
absl::StatusOr<GraphValue> GaussianNoise(const LayerCall& call,
                                         const v1::Layer::GaussianNoise& options);
absl::StatusOr<GraphValue> GaussianDropout(const LayerCall& call,
                                           const v1::Layer::Dropout& options);
// Returns the dropout of ones, with `row_shape` for each row of `x`. The positions of `x` over
// which the result is broadcast are dropped together.
GraphValue DropoutFactors(GraphBuilder& graph, const GraphValue& x,
                          const std::vector<int64_t>& row_shape, double rate);

// The layers that move values are in reshaping.cc. `axes` is 1 or 2.
absl::StatusOr<GraphValue> Flatten(const LayerCall& call);
absl::StatusOr<GraphValue> Reshape(const LayerCall& call, const v1::Layer::Reshape& options);
absl::StatusOr<GraphValue> Permute(const LayerCall& call, const v1::Layer::Permute& options);
absl::StatusOr<GraphValue> RepeatVector(const LayerCall& call,
                                        const v1::Layer::RepeatVector& options);
absl::StatusOr<GraphValue> ZeroPadding(const LayerCall& call, int axes,
                                       const v1::Layer::ZeroPadding& options);

// These two stand for what a Keras model does outside layers. They are in slice.cc and
// operation.cc.
absl::StatusOr<GraphValue> Slice(const LayerCall& call, const v1::Layer::Slice& options);
absl::StatusOr<GraphValue> Operation(const LayerCall& call, const v1::Layer::Operation& options);

// The layers that merge several inputs are in merge.cc.
absl::StatusOr<GraphValue> Add(const LayerCall& call);
absl::StatusOr<GraphValue> Subtract(const LayerCall& call);
absl::StatusOr<GraphValue> Average(const LayerCall& call);
absl::StatusOr<GraphValue> Maximum(const LayerCall& call);
absl::StatusOr<GraphValue> Minimum(const LayerCall& call);
absl::StatusOr<GraphValue> Multiply(const LayerCall& call);
absl::StatusOr<GraphValue> Concatenate(const LayerCall& call,
                                       const v1::Layer::Concatenate& options);
absl::StatusOr<GraphValue> Dot(const LayerCall& call, const v1::Layer::Dot& options);

// The recurrent layers are in recurrent.cc. `cell` is "lstm", "gru" or "simple_rnn".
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
absl::StatusOr<GraphValue> UnitNormalization(const LayerCall& call,
                                             const v1::Layer::UnitNormalization& options);

// The transformer layers are in attention.cc.
absl::StatusOr<GraphValue> Attention(const LayerCall& call, const v1::Layer::Attention& options);
absl::StatusOr<GraphValue> PositionEmbedding(const LayerCall& call,
                                             const v1::Layer::PositionEmbedding& options);

}  // namespace gradmesh::layers

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_LAYERS_H_
