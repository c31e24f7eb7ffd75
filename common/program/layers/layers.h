#ifndef GRADMESH_COMMON_PROGRAM_LAYERS_LAYERS_H_
#define GRADMESH_COMMON_PROGRAM_LAYERS_LAYERS_H_

#include "absl/status/statusor.h"
#include "common/program/layers/layer_call.h"

// Each function checks a layer's inputs and adds its variables and nodes.
namespace gradmesh::layers {

// core.cc
absl::StatusOr<Term> Dense(const LayerCall& call, const v1::Layer::Dense& options);
absl::StatusOr<Term> Embedding(const LayerCall& call, const v1::Layer::Embedding& options);
absl::StatusOr<Term> Dropout(const LayerCall& call, const v1::Layer::Dropout& options);
absl::StatusOr<Term> Activation(const LayerCall& call, const v1::Layer::Activation& options);

// merge.cc
absl::StatusOr<Term> Add(const LayerCall& call);
absl::StatusOr<Term> Concatenate(const LayerCall& call, const v1::Layer::Concatenate& options);
absl::StatusOr<Term> Dot(const LayerCall& call, const v1::Layer::Dot& options);

}  // namespace gradmesh::layers

#endif  // GRADMESH_COMMON_PROGRAM_LAYERS_LAYERS_H_
