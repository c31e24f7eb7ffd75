#include "common/job/prepared_manifest.h"

#include "common/base/status.h"
#include "common/job/failure.h"
#include "common/storage/checksums.h"

namespace gradmesh {
namespace {

absl::Status MissingIsDamage(std::string_view path, const absl::Status& status) {
  return absl::IsNotFound(status) ? PreparedDataDamage(path, "is missing") : status;
}

}  // namespace

absl::Status PreparedDataDamage(std::string_view path, std::string_view fault) {
  return BlamePreparedData(
      absl::DataLossError(absl::StrCat("the prepared data is damaged: ", path, " ", fault)));
}

absl::Status WritePreparedManifest(FileSystem& files, const std::string& folder,
                                   const v1::PreparedManifest& manifest) {
  return WriteFile(files, JoinPath(folder, kPreparedManifest),
                   WithChecksumLine(manifest.SerializeAsString()));
}

absl::StatusOr<v1::PreparedManifest> ReadPreparedManifest(FileSystem& files,
                                                          const std::string& folder) {
  const std::string path = JoinPath(folder, kPreparedManifest);
  const absl::StatusOr<std::string> stored = ReadFile(files, path, INT32_MAX);
  if (absl::IsOutOfRange(stored.status())) return PreparedDataDamage(path, "is too long");
  GM_RETURN_IF_ERROR(MissingIsDamage(path, stored.status()));
  const std::optional<std::string_view> bytes = CheckedContents(*stored);
  v1::PreparedManifest manifest;
  if (!bytes || !manifest.ParseFromString(*bytes)) {
    return PreparedDataDamage(path, "does not match its checksum");
  }
  return manifest;
}

absl::StatusOr<const v1::PreparedManifest::File*> FindPreparedFile(
    const v1::PreparedManifest& manifest, const std::string& path) {
  const auto found = manifest.files().find(FileName(path));
  if (found == manifest.files().end()) return PreparedDataDamage(path, "is not in the manifest");
  return &found->second;
}

absl::StatusOr<std::unique_ptr<File>> OpenPreparedFile(FileSystem& files, const std::string& path,
                                                       const v1::PreparedManifest::File& listed) {
  absl::StatusOr<std::unique_ptr<File>> file = files.Open(path);
  GM_RETURN_IF_ERROR(MissingIsDamage(path, file.status()));
  GM_ASSIGN_OR_RETURN(const int64_t size, (*file)->Size());
  if (size == listed.bytes()) return file;
  return PreparedDataDamage(path, absl::StrCat("has ", size, " bytes instead of ", listed.bytes()));
}

absl::Status CheckPreparedBlocks(std::string_view path, const v1::PreparedManifest::File& listed,
                                 int64_t offset, std::string_view bytes) {
  for (int64_t at = 0; at < std::ssize(bytes); at += kPreparedBlockBytes) {
    const int64_t block = (offset + at) / kPreparedBlockBytes;
    if (block >= listed.checksums_size() || ChecksumOf(bytes.substr(at, kPreparedBlockBytes)) !=
                                                listed.checksums(static_cast<int>(block))) {
      return PreparedDataDamage(
          path, absl::StrCat("does not match its checksum in the block at byte ", offset + at));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadPreparedBlocks(const File& file, std::string_view path,
                                const v1::PreparedManifest::File& listed, int64_t offset,
                                std::span<char> buffer) {
  const absl::StatusOr<int64_t> count = file.ReadAt(offset, buffer);
  GM_RETURN_IF_ERROR(MissingIsDamage(path, count.status()));
  if (*count < std::ssize(buffer)) return PreparedDataDamage(path, "has been cut short");
  return CheckPreparedBlocks(path, listed, offset, {buffer.data(), buffer.size()});
}

absl::StatusOr<std::string> ReadPreparedFile(FileSystem& files, const std::string& folder,
                                             std::string_view name) {
  const std::string path = JoinPath(folder, name);
  GM_ASSIGN_OR_RETURN(const v1::PreparedManifest manifest, ReadPreparedManifest(files, folder));
  GM_ASSIGN_OR_RETURN(const auto* listed, FindPreparedFile(manifest, path));
  GM_ASSIGN_OR_RETURN(const auto file, OpenPreparedFile(files, path, *listed));
  std::string contents(listed->bytes(), '\0');
  GM_RETURN_IF_ERROR(ReadPreparedBlocks(*file, path, *listed, 0, contents));
  return contents;
}

}  // namespace gradmesh
