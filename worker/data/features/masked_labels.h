// Finds the labels that a loss masks, which need not be valid classes.

#ifndef GRADMESH_WORKER_DATA_FEATURES_MASKED_LABELS_H_
#define GRADMESH_WORKER_DATA_FEATURES_MASKED_LABELS_H_

#include "gradmesh/v1/job.pb.h"
#include "worker/data/features/feature_chunk.h"

namespace gradmesh::data {

// Sets `labels.is_masked` where a loss's `mask` feature will be 0. `cells` holds the values of
// `source`, which is the mask itself or the feature that it is derived from. A mask whose values
// depend on all rows, through a vocabulary or a scale, marks nothing.
void MarkMaskedLabels(const v1::Feature& mask, const v1::Feature& source, const FeatureChunk& cells,
                      FeatureChunk& labels);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_MASKED_LABELS_H_
