// Recognises image and sound files by their names and their first bytes.

#ifndef GRADMESH_COMMON_JOB_MEDIA_FILES_H_
#define GRADMESH_COMMON_JOB_MEDIA_FILES_H_

#include <cstdint>
#include <optional>
#include <string_view>

namespace gradmesh {

enum class MediaKind : uint8_t { kImage, kAudio };

// The formats that gradmesh cannot read are recognised too, so that such a file is a bad row and is
// not left out in silence.
struct MediaFormat {
  MediaKind kind;
  // The name reads like "JPEG" or "WAV".
  std::string_view name;
};

// Returns the kind that a path's extension stands for, in any letter case.
std::optional<MediaKind> MediaKindOfName(std::string_view path);

// Returns the format of a file that starts with these bytes. Twelve of them are enough.
std::optional<MediaFormat> MediaFormatOf(std::string_view start);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_MEDIA_FILES_H_
