#include "worker/data/media/image_codecs.h"

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>

// clang-format off
// jpeglib.h needs <cstdio>, and jerror.h needs jpeglib.h.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on
#include <png.h>
#include <webp/decode.h>
#include <webp/demux.h>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh::data {
namespace {

// This is JPEG's own limit. It also bounds the memory for resizing a very narrow image.
constexpr int64_t kLongestSide = 65'535;
// Each scan of a progressive JPEG is a pass over all pixels, and may take only a few bytes.
constexpr int kMostScans = 200;

absl::Status CheckPixelCount(int64_t height, int64_t width, int64_t max_pixels) {
  const bool is_long = std::max(height, width) > kLongestSide;
  if (!is_long && height * width <= max_pixels) return absl::OkStatus();
  return BadInput("the image has ", width, " x ", height, " pixels, but ",
                  is_long ? "the limit for a side is " : "the feature's max_pixels is ",
                  FormatCount(is_long ? kLongestSide : max_pixels));
}

// libjpeg and libpng report an error to a handler that must not return.
class CodecGuard {
 public:
  explicit CodecGuard(std::string_view format) : format_(format) {}

  // Runs calls into the library, and returns the error that ends them. Fail skips destructors, so
  // `calls` must have no object with one alive during such a call.
  template <typename Calls>
  absl::Status Run(const Calls& calls) {
    if (setjmp(jump_) != 0) return BadInput("this ", format_, " file is broken: ", cause_);
    calls();
    return absl::OkStatus();
  }

  [[noreturn]] void Fail(const char* cause) {
    cause_ = Printable(cause);
    std::longjmp(jump_, 1);
  }

 private:
  const std::string_view format_;
  std::string cause_;
  std::jmp_buf jump_;
};

constexpr char kCutShort[] = "it is cut short";

[[noreturn]] void OnJpegError(j_common_ptr jpeg) {
  std::array<char, JMSG_LENGTH_MAX> cause;
  jpeg->err->format_message(jpeg, cause.data());
  static_cast<CodecGuard*>(jpeg->client_data)
      ->Fail(jpeg->err->msg_code == JWRN_JPEG_EOF ? kCutShort : cause.data());
}

// libjpeg only warns of lost pixels, and fills them with grey. Its other warnings, such as of stray
// bytes between segments, are common in the files of cameras, and are harmless.
void OnJpegMessage(j_common_ptr jpeg, int level) {
  constexpr std::array kLosePixels = {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE,
                                      JWRN_MUST_RESYNC};
  if (level < 0 && std::ranges::count(kLosePixels, jpeg->err->msg_code) > 0) OnJpegError(jpeg);
}

void OnJpegProgress(j_common_ptr jpeg) {
  if (reinterpret_cast<j_decompress_ptr>(jpeg)->input_scan_number <= kMostScans) return;
  static_cast<CodecGuard*>(jpeg->client_data)->Fail("it has too many scans");
}

// A JPEG file has the inks inverted, as Adobe's programs write them.
void CmykToRgb(Image& image) {
  for (int64_t i = 0; i < image.height * image.width; ++i) {
    const int white = image.pixels[4 * i + 3];
    for (int c = 0; c < 3; ++c) {
      image.pixels[3 * i + c] = white - ((255 - image.pixels[4 * i + c]) * white + 127) / 255;
    }
  }
  image.channels = 3;
  image.pixels.resize(image.height * image.width * 3);
}

[[noreturn]] void OnPngError(png_structp png, png_const_charp cause) {
  static_cast<CodecGuard*>(png_get_error_ptr(png))->Fail(cause);
}

void OnPngRead(png_structp png, png_bytep out, size_t count) {
  std::string_view& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (rest.size() < count) png_error(png, kCutShort);
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(out), count));
}

}  // namespace

absl::StatusOr<StoredImage> DecodeJpeg(std::string_view file, int64_t max_pixels) {
  CodecGuard guard("JPEG");
  jpeg_error_mgr errors;
  jpeg_progress_mgr progress = {.progress_monitor = OnJpegProgress};
  jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&errors), .client_data = &guard};
  errors.error_exit = OnJpegError;
  errors.emit_message = OnJpegMessage;
  const absl::Cleanup destroy = [&] { jpeg_destroy_decompress(&jpeg); };
  GM_RETURN_IF_ERROR(guard.Run([&] {
    jpeg_create_decompress(&jpeg);
    jpeg.progress = &progress;
    jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t*>(file.data()), file.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg, TRUE);
  }));
  GM_RETURN_IF_ERROR(CheckPixelCount(jpeg.image_height, jpeg.image_width, max_pixels));
  const bool is_cmyk = jpeg.out_color_space == JCS_CMYK;
  if (!is_cmyk) jpeg.out_color_space = JCS_RGB;
  StoredImage stored = {Image(jpeg.image_height, jpeg.image_width, is_cmyk ? 4 : 3)};
  for (const auto* marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (stored.exif.empty() && data.starts_with("Exif")) stored.exif = data;
  }
  GM_RETURN_IF_ERROR(guard.Run([&] {
    jpeg_start_decompress(&jpeg);
    while (jpeg.output_scanline < jpeg.output_height) {
      uint8_t* row = stored.image.At(jpeg.output_scanline, 0);
      jpeg_read_scanlines(&jpeg, &row, 1);
    }
  }));
  if (is_cmyk) CmykToRgb(stored.image);
  return stored;
}

absl::StatusOr<StoredImage> DecodePng(std::string_view file, int64_t max_pixels) {
  CodecGuard guard("PNG");
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &guard, OnPngError,
                                           [](png_structp, png_const_charp) {});
  png_infop info = png_create_info_struct(png);
  const absl::Cleanup destroy = [&] { png_destroy_read_struct(&png, &info, nullptr); };
  if (info == nullptr) return absl::ResourceExhaustedError("there is no memory to read a PNG");
  GM_RETURN_IF_ERROR(guard.Run([&] {
    png_set_read_fn(png, &file, OnPngRead);
    // Texts and colour profiles are skipped, since they could expand to any size.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_read_info(png, info);
  }));
  const int64_t height = png_get_image_height(png, info);
  const int64_t width = png_get_image_width(png, info);
  GM_RETURN_IF_ERROR(CheckPixelCount(height, width, max_pixels));
  int passes = 0;
  GM_RETURN_IF_ERROR(guard.Run([&] {
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
  }));
  StoredImage stored = {Image(height, width, png_get_channels(png, info))};
  GM_RETURN_IF_ERROR(guard.Run([&] {
    for (int64_t row = 0; row < passes * height; ++row) {
      png_read_row(png, stored.image.At(row % height, 0), nullptr);
    }
  }));
  // EXIF data may follow the pixels. A fault there has cost no pixel.
  guard.Run([&] { png_read_end(png, info); }).IgnoreError();
  png_uint_32 size = 0;
  if (png_bytep exif = nullptr; png_get_eXIf_1(png, info, &size, &exif) != 0) {
    stored.exif.assign(reinterpret_cast<const char*>(exif), size);
  }
  return stored;
}

absl::StatusOr<StoredImage> DecodeWebp(std::string_view file, int64_t max_pixels) {
  const auto broken = [] { return BadInput("this WebP file is broken or cut short"); };
  const WebPData data = {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  int width = 0;
  int height = 0;
  if (WebPGetInfo(data.bytes, data.size, &width, &height) == 0) return broken();
  GM_RETURN_IF_ERROR(CheckPixelCount(height, width, max_pixels));
  // The decoder for animations takes still images too, and gives RGBA by default.
  WebPAnimDecoder* const decoder = WebPAnimDecoderNew(&data, nullptr);
  const absl::Cleanup destroy = [&] { WebPAnimDecoderDelete(decoder); };
  WebPAnimInfo canvas;
  uint8_t* pixels = nullptr;
  int time = 0;
  if (WebPAnimDecoderGetInfo(decoder, &canvas) == 0 ||
      WebPAnimDecoderGetNext(decoder, &pixels, &time) == 0) {
    return broken();
  }
  StoredImage stored = {Image(canvas.canvas_height, canvas.canvas_width, 4)};
  std::copy_n(pixels, stored.image.pixels.size(), stored.image.pixels.begin());
  if (WebPChunkIterator exif;
      WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder), "EXIF", 1, &exif) != 0) {
    stored.exif.assign(reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size);
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return stored;
}

}  // namespace gradmesh::data
