// The manifest of a folder of prepared data, and reads of that folder that check what they return.
//
// Damage, which includes a missing file, gives DATA_LOSS with the mark of BlamePreparedData. Any
// other error of the storage, such as an outage, is passed on as it is.

#ifndef GRADMESH_COMMON_JOB_PREPARED_MANIFEST_H_
#define GRADMESH_COMMON_JOB_PREPARED_MANIFEST_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/prepared_data.pb.h"

namespace gradmesh {

inline constexpr std::string_view kPreparedManifest = "manifest.pb";

// Each block has a checksum. A block is no larger than what Linux reads ahead at a page fault, so
// checking the block of a shuffled row reads nothing more from the disk.
inline constexpr int64_t kPreparedBlockBytes = 64 << 10;

absl::Status PreparedDataDamage(std::string_view path, std::string_view fault);

absl::Status WritePreparedManifest(FileSystem& files, const std::string& folder,
                                   const v1::PreparedManifest& manifest);
absl::StatusOr<v1::PreparedManifest> ReadPreparedManifest(FileSystem& files,
                                                          const std::string& folder);

// Returns what the manifest says of the file at `path`. The result points into `manifest`.
absl::StatusOr<const v1::PreparedManifest::File*> FindPreparedFile(
    const v1::PreparedManifest& manifest, const std::string& path);

// Opens a file, and checks its size.
absl::StatusOr<std::unique_ptr<File>> OpenPreparedFile(FileSystem& files, const std::string& path,
                                                       const v1::PreparedManifest::File& listed);

// Checks whole blocks of the file at `path`, which begin at `offset`.
absl::Status CheckPreparedBlocks(std::string_view path, const v1::PreparedManifest::File& listed,
                                 int64_t offset, std::string_view bytes);

// Reads and checks whole blocks, as many as fill `buffer`.
absl::Status ReadPreparedBlocks(const File& file, std::string_view path,
                                const v1::PreparedManifest::File& listed, int64_t offset,
                                std::span<char> buffer);

// Reads and checks a whole file of a folder.
absl::StatusOr<std::string> ReadPreparedFile(FileSystem& files, const std::string& folder,
                                             std::string_view name);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_PREPARED_MANIFEST_H_
