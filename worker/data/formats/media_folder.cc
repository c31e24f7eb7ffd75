#include "worker/data/formats/media_folder.h"

#include <algorithm>

#include "common/base/status.h"
#include "worker/data/formats/column_names.h"

namespace gradmesh::data {
namespace {

bool NamesClasses(const std::string& column) {
  const std::string name = LooseName(column);
  return name == "label" || name == "labels";
}

class MediaFolderSource final : public RowSource {
 public:
  explicit MediaFolderSource(std::shared_ptr<const MediaFolder> folder)
      : folder_(std::move(folder)) {}

  absl::Status Start(const ReadOptions& options) {
    facts_ = {.path = folder_->root, .has_lines = false};
    const bool is_image = folder_->kind == MediaKind::kImage;
    std::vector<std::string> present = {is_image ? "image" : "audio", "label"};
    if (options.media.size() == 1) present[0] = *options.media.begin();
    if (std::ranges::count(options.wanted, "labels") > 0) present.emplace_back("labels");
    const absl::StatusOr<std::vector<int>> positions = FindColumns(options, present, facts_);
    GM_RETURN_IF_ERROR(Annotate(
        absl::StrCat(Printable(folder_->root), " is a folder of ", is_image ? "images" : "sounds"),
        positions.status()));
    positions_ = *positions;
    return absl::OkStatus();
  }

  absl::StatusOr<Parser> Next() override {
    constexpr int64_t kFilesInBlock = 4096;
    const int64_t first = rows_read_;
    rows_read_ = std::min(first + kFilesInBlock, std::ssize(folder_->paths));
    if (rows_read_ == first) return nullptr;
    return [this, first, end = rows_read_](RowBlock& block) {
      for (int64_t row = first; row < end; ++row) {
        const std::string& path = folder_->paths[row];
        const std::span<Cell> cells = block.AddRow(row + 1);
        for (size_t i = 0; i < cells.size(); ++i) {
          cells[i] = Cell::Text(positions_[i] == 0 ? std::string_view(path)
                                                   : block.Keep(folder_->ClassOf(path)));
          if (!cells[i].is_missing()) continue;
          block.Reject(row - first, BadInput(Printable(path), " is in no class's subfolder"));
        }
      }
      return absl::OkStatus();
    };
  }

  double share_read() const override {
    return static_cast<double>(rows_read_) / static_cast<double>(folder_->paths.size());
  }

 private:
  const std::shared_ptr<const MediaFolder> folder_;
  std::vector<int> positions_;
  int64_t rows_read_ = 0;
};

}  // namespace

std::string MediaFolder::ClassOf(std::string_view path) const {
  if (!has_subfolders) return FileName(root);
  path.remove_prefix(JoinPath(root, "").size());
  const size_t slash = path.find('/');
  return std::string(slash == std::string_view::npos ? "" : path.substr(0, slash));
}

bool WantsClasses(const ReadOptions& options) {
  return std::ranges::any_of(options.wanted, NamesClasses);
}

OpenedSource OpenMediaFolder(std::shared_ptr<const MediaFolder> folder,
                             const ReadOptions& options) {
  auto source = std::make_unique<MediaFolderSource>(std::move(folder));
  GM_RETURN_IF_ERROR(source->Start(options));
  return source;
}

}  // namespace gradmesh::data
