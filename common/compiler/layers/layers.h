#ifndef GRADMESH_COMMON_COMPILER_LAYERS_LAYERS_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_LAYERS_H_

#include "absl/status/statusor.h"
#include "common/compiler/layers/layer_call.h"

// Each function checks a layer's inputs and adds its variables and nodes.
namespace gradmesh::layers {

// core.cc
absl::StatusOr<Term> Dense(const LayerCall& call, const v1::Layer::Dense& options);
absl::StatusOr<Term> Embedding(const LayerCall& call, const v1::Layer::Embedding& options);
absl::StatusOr<Term> Dropout(const LayerCall& call, const v1::Layer::Dropout& options);
absl::StatusOr<Term> Activation(const LayerCall& call, const v1::Layer::Activation& options);
absl::StatusOr<Term> Flatten(const LayerCall& call);
absl::StatusOr<Term> Reshape(const LayerCall& call, const v1::Layer::Reshape& options);

// merge.cc
absl::StatusOr<Term> Add(const LayerCall& call);
absl::StatusOr<Term> Multiply(const LayerCall& call);
absl::StatusOr<Term> Concatenate(const LayerCall& call, const v1::Layer::Concatenate& options);
absl::StatusOr<Term> Dot(const LayerCall& call, const v1::Layer::Dot& options);

// recurrent.cc. `cell` is "lstm" or "gru".
absl::StatusOr<Term> Recurrent(const LayerCall& call, const std::string& cell,
                               const v1::Layer::Recurrent& options);
absl::StatusOr<Term> Bidirectional(const LayerCall& call, const v1::Layer::Bidirectional& options);

// spatial.cc. `axes` is 1 or 2, and `method` is "max" or "average".
absl::StatusOr<Term> Convolution(const LayerCall& call, int axes,
                                 const v1::Layer::Convolution& options);
absl::StatusOr<Term> Pooling(const LayerCall& call, int axes, const std::string& method,
                             const v1::Layer::Pooling& options);
absl::StatusOr<Term> GlobalPooling(const LayerCall& call, int axes, const std::string& method,
                                   const v1::Layer::GlobalPooling& options);

// normalization.cc
absl::StatusOr<Term> BatchNormalization(const LayerCall& call,
                                        const v1::Layer::BatchNormalization& options);
absl::StatusOr<Term> LayerNormalization(const LayerCall& call,
                                        const v1::Layer::LayerNormalization& options);

// attention.cc
absl::StatusOr<Term> Attention(const LayerCall& call, const v1::Layer::Attention& options);
absl::StatusOr<Term> PositionEmbedding(const LayerCall& call,
                                       const v1::Layer::PositionEmbedding& options);

}  // namespace gradmesh::layers

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_LAYERS_H_
