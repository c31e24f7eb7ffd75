#include "common/storage/file_system.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh {

absl::Status Writer::AppendFile(const File& file, int64_t bytes) {
  std::string piece;
  for (int64_t offset = 0; offset < bytes; offset += std::ssize(piece)) {
    piece.resize(std::min<int64_t>(bytes - offset, 1 << 20));
    GM_ASSIGN_OR_RETURN(const int64_t count, file.ReadAt(offset, piece));
    if (count < std::ssize(piece)) {
      return absl::DataLossError(file.Location() + " shrank while it was being copied");
    }
    GM_RETURN_IF_ERROR(Append(piece));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadFile(FileSystem& files, const std::string& path, int64_t limit) {
  std::string contents;
  GM_RETURN_IF_ERROR(ReadLatest(files, path, [&](const File& file) {
    GM_ASSIGN_OR_RETURN(const int64_t size, file.Size());
    if (size > limit) {
      return absl::OutOfRangeError(absl::StrCat(path, " has ", FormatBytes(size),
                                                ", and the limit is ", FormatBytes(limit)));
    }
    contents.resize(size);
    GM_ASSIGN_OR_RETURN(const int64_t count, file.ReadAt(0, contents));
    contents.resize(count);
    return absl::OkStatus();
  }));
  return contents;
}

absl::Status ReadLatest(FileSystem& files, const std::string& path,
                        absl::FunctionRef<absl::Status(const File&)> read) {
  for (int tries_left = 4;; --tries_left) {
    GM_ASSIGN_OR_RETURN(const auto file, files.Open(path));
    absl::Status status = read(*file);
    if (!absl::IsFailedPrecondition(status) || tries_left == 0) return status;
  }
}

absl::Status ForEachPiece(const File& file, absl::FunctionRef<void(std::string_view)> take) {
  std::string buffer(1 << 20, '\0');
  for (int64_t offset = 0;;) {
    GM_ASSIGN_OR_RETURN(const int64_t count, file.ReadAt(offset, buffer));
    if (count == 0) return absl::OkStatus();
    take(std::string_view(buffer).substr(0, count));
    offset += count;
  }
}

absl::Status WriteFile(FileSystem& files, const std::string& path, std::string_view contents) {
  GM_ASSIGN_OR_RETURN(const auto writer, files.Create(path, std::ssize(contents)));
  GM_RETURN_IF_ERROR(writer->Append(contents));
  return writer->Commit();
}

absl::Status CopyFile(FileSystem& files, const std::string& from, const std::string& to) {
  GM_ASSIGN_OR_RETURN(const auto file, files.Open(from));
  GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  GM_ASSIGN_OR_RETURN(const auto writer, files.Create(to, size));
  GM_RETURN_IF_ERROR(writer->AppendFile(*file, size));
  return writer->Commit();
}

absl::Status AppendToFile(FileSystem& files, const std::string& path, std::string_view contents) {
  GM_ASSIGN_OR_RETURN(const auto file, files.Edit(path));
  GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  return file->WriteAt(size, contents);
}

absl::StatusOr<std::vector<std::string>> ListIfExists(FileSystem& files,
                                                      const std::string& directory) {
  absl::StatusOr<std::vector<std::string>> names = files.List(directory);
  if (absl::IsNotFound(names.status())) return std::vector<std::string>();
  return names;
}

}  // namespace gradmesh
