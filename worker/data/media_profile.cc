#include "worker/data/media_profile.h"

#include <algorithm>
#include <bit>

#include "common/job/media_files.h"
#include "worker/data/formats/media_cells.h"
#include "worker/data/media/image.h"
#include "worker/data/media/sound.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kFilesMeasured = 64;

std::optional<MediaKind> MediaKindOfCell(const Cell& cell) {
  if (cell.kind() == Cell::Kind::kObject) {
    const Cell bytes = cell.Member("bytes");
    return MediaKindOfCell(bytes.is_missing() ? cell.Member("path") : bytes);
  }
  if (cell.is_text()) {
    // Most texts have no point among their last characters, where an extension would begin.
    const std::string_view end = cell.text().substr(std::max<size_t>(cell.text().size(), 5) - 5);
    return end.find('.') == std::string_view::npos ? std::nullopt : MediaKindOfName(end);
  }
  if (cell.media().empty()) return std::nullopt;
  const std::optional<MediaFormat> format = MediaFormatOf(cell.media());
  return format ? std::optional(format->kind) : std::nullopt;
}

void MeasureImage(std::string_view file, v1::DataSurvey::Column& column) {
  const absl::StatusOr<Image> image = DecodeImage(file, {});
  if (!image.ok()) return;
  column.set_height(std::max(column.height(), image->height));
  column.set_width(std::max(column.width(), image->width));
  for (size_t i = 0; i < image->pixels.size() && !column.has_color(); i += 3) {
    const uint8_t* const rgb = &image->pixels[i];
    column.set_has_color(rgb[0] != rgb[1] || rgb[1] != rgb[2]);
  }
}

void MeasureSound(std::string_view file, v1::DataSurvey::Column& column) {
  const absl::StatusOr<Sound> sound = DecodeSound(file, kDefaultMaxSamples);
  if (!sound.ok()) return;
  column.set_sample_rate(std::max(column.sample_rate(), sound->rate));
  column.set_seconds(std::max(column.seconds(), static_cast<double>(sound->samples.size()) /
                                                    static_cast<double>(sound->rate)));
}

}  // namespace

bool SurveyMediaCell(FileSystem& files, const Cell& cell, const FileFacts& table,
                     v1::DataSurvey::Column& column) {
  const std::optional<MediaKind> kind = MediaKindOfCell(cell);
  if (!kind) return false;
  const bool is_image = kind == MediaKind::kImage;
  if (is_image) column.set_images(column.images() + 1);
  if (!is_image) column.set_sounds(column.sounds() + 1);
  // A folder is sorted by class, so later files are measured too, at growing distances.
  const int64_t count = column.images() + column.sounds();
  if (count > kFilesMeasured &&
      count % (int64_t{1} << (std::bit_width<uint64_t>(count) - 4)) != 0) {
    return true;
  }
  RowBlock scratch(table);
  if (const absl::StatusOr<MediaFile> file = ReadMediaFile(files, cell, scratch); file.ok()) {
    (is_image ? MeasureImage : MeasureSound)(file->bytes, column);
  }
  return true;
}

}  // namespace gradmesh::data
