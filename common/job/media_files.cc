#include "common/job/media_files.h"

#include <array>

#include "re2/re2.h"

namespace gradmesh {
namespace {

struct Signature {
  MediaFormat format;
  LazyRE2 pattern;
};

}  // namespace

std::optional<MediaKind> MediaKindOfName(std::string_view path) {
  static const LazyRE2 image = {
      R"((?i)\.(jpe?g|jpe|jfif|png|webp|gif|bmp|tiff?|hei[cf]|avif|jp2|jxl|p[bgp]m)$)",
      RE2::Latin1};
  static const LazyRE2 audio = {R"((?i)\.(wave?|flac|mp3|og[ga]|opus|m4a|aac|aiff?|wma|sph)$)",
                                RE2::Latin1};
  if (RE2::PartialMatch(path, *image)) return MediaKind::kImage;
  if (RE2::PartialMatch(path, *audio)) return MediaKind::kAudio;
  return std::nullopt;
}

std::optional<MediaFormat> MediaFormatOf(std::string_view start) {
  using enum MediaKind;
  static const std::array<Signature, 13> signatures = {{
      {{kImage, "JPEG"}, {R"(^\xff\xd8\xff)", RE2::Latin1}},
      {{kImage, "PNG"}, {R"(^\x89PNG\r\n)", RE2::Latin1}},
      {{kImage, "WebP"}, {R"((?s)^RIFF....WEBP)", RE2::Latin1}},
      {{kAudio, "WAV"}, {R"((?s)^(RIFF|RF64)....WAVE)", RE2::Latin1}},
      {{kAudio, "FLAC"}, {R"(^fLaC[\x00\x80])", RE2::Latin1}},
      {{kImage, "GIF"}, {R"(^GIF8[79]a)", RE2::Latin1}},
      {{kImage, "BMP"}, {R"((?s)^BM....\x00{4})", RE2::Latin1}},
      {{kImage, "TIFF"}, {R"(^(II\*\x00|MM\x00\*))", RE2::Latin1}},
      {{kImage, "HEIF or AVIF"}, {R"((?s)^\x00...ftyp(hei.|mif1|avi.))", RE2::Latin1}},
      {{kAudio, "M4A"}, {R"((?s)^\x00...ftypM4A)", RE2::Latin1}},
      {{kAudio, "MP3"}, {R"(^(ID3[\x02-\x04]|\xff[\xfb\xf3]))", RE2::Latin1}},
      {{kAudio, "Ogg"}, {R"(^OggS\x00)", RE2::Latin1}},
      {{kAudio, "NIST SPHERE"}, {R"(^NIST_1A\n)", RE2::Latin1}},
  }};
  for (const Signature& signature : signatures) {
    if (RE2::PartialMatch(start.substr(0, 12), *signature.pattern)) return signature.format;
  }
  return std::nullopt;
}

}  // namespace gradmesh
