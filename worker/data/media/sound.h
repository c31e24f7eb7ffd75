// Decodes WAV and FLAC files with libsndfile, and resamples them with soxr.

#ifndef GRADMESH_WORKER_DATA_MEDIA_SOUND_H_
#define GRADMESH_WORKER_DATA_MEDIA_SOUND_H_

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/media.pb.h"

namespace gradmesh::data {

inline constexpr int64_t kDefaultMaxSamples = 64'000'000;

struct Sound {
  int64_t rate = 0;
  // Each sample is the mean of the file's channels. Integers are scaled to the range from -1 to 1.
  std::vector<float> samples;
};

// The limit counts the samples of all channels, and is checked before any is decoded. A file that
// is broken, cut short, empty or of another format gives INVALID_ARGUMENT.
absl::StatusOr<Sound> DecodeSound(std::string_view file, int64_t max_samples);

// The two functions below need complete options, as a FeatureSummary has them.

// Returns the number of samples that the sound has after resampling and cutting.
int64_t SampleCount(const Sound& sound, const v1::AudioSpec& options);

// Writes a file's resampled, cut and normalised samples, and fills the rest of `out` with zeros.
absl::Status ReadSamples(std::string_view file, const v1::AudioSpec& options, std::span<float> out);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_SOUND_H_
