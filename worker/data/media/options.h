// Completes the options of `image` and `audio` features, so that a FeatureSummary has all of them.

#ifndef GRADMESH_WORKER_DATA_MEDIA_OPTIONS_H_
#define GRADMESH_WORKER_DATA_MEDIA_OPTIONS_H_

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "gradmesh/v1/media.pb.h"

namespace gradmesh::data {

inline constexpr int64_t kMostSamplesInRow = 1 << 24;

// An option is taken from the first of these that has it: the job's `stated` options; the `base`
// options of a processor or of an earlier model; the Program's input; and the defaults.
// `input_shape` is the shape of one row of that input, with 0 where the size may vary. It is empty
// for a model of layers.
//
// If nothing gives an image's size, `size` and `resize` stay empty.
absl::StatusOr<v1::ImageSpec> CompleteOptions(const v1::ImageSpec& stated, v1::ImageSpec base,
                                              std::span<const int64_t> input_shape);
absl::StatusOr<v1::AudioSpec> CompleteOptions(const v1::AudioSpec& stated, v1::AudioSpec base,
                                              std::span<const int64_t> input_shape);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_OPTIONS_H_
