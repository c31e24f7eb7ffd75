#include "worker/data/formats/media_cells.h"

#include <algorithm>

#include "common/base/status.h"

namespace gradmesh::data {
namespace {

constexpr size_t kLongestMediaPath = 4096;

Cell BytesOrPathOf(const Cell& cell) {
  if (cell.kind() != Cell::Kind::kObject) return cell;
  if (!cell.Member("bytes").is_missing()) return cell.Member("bytes");
  return cell.Member("path").is_missing() ? cell : cell.Member("path");
}

}  // namespace

absl::StatusOr<std::string> MediaPathIn(const Cell& cell, const FileFacts& file) {
  const Cell inner = BytesOrPathOf(cell);
  if (inner.kind() == Cell::Kind::kMedia) return "";
  if (!inner.is_text()) return inner.Unexpected("the path of a file, or its bytes");
  if (inner.text().size() > kLongestMediaPath || inner.text().find('\0') != std::string::npos) {
    return BadInput("found ", FormatBytes(static_cast<double>(inner.text().size())),
                    " that are neither a path nor a file in a known format");
  }
  std::string path(inner.text());
  GM_RETURN_IF_ERROR(CheckPath(path));
  // Such a path was written on Windows.
  if (path.find('/') == std::string::npos) std::ranges::replace(path, '\\', '/');
  if (!IsAbsolute(path)) path = JoinPath(ParentOf(file.path), path);
  // On a disk, ".." follows links, so only the operating system can resolve it.
  return IsUrl(path) ? NormalPath(path) : path;
}

absl::StatusOr<MediaFile> ReadMediaFile(FileSystem& files, const Cell& cell, RowBlock& block) {
  GM_ASSIGN_OR_RETURN(std::string path, MediaPathIn(cell, block.file()));
  if (path.empty()) return MediaFile{.bytes = BytesOrPathOf(cell).media()};
  const absl::StatusOr<std::string> bytes = AsBadInput(ReadFile(files, path, kLongestRow));
  if (!bytes.ok()) return WithMessage(bytes.status(), Printable(bytes.status().message()));
  return MediaFile{std::move(path), block.Keep(*bytes)};
}

}  // namespace gradmesh::data
