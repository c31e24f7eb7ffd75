// A pack is one upload that holds many small data files, such as images. It spares the cluster a
// call, a sync and a database entry for each of them.
//
// A pack has the length of its index as a little-endian int64, the index as a serialized
// UploadPack, and then the files' contents. A job lists it among its uploads at the path that
// UploadPackPath returns. The Python client's side is in gradmesh/upload_packs.py.

#ifndef GRADMESH_COMMON_JOB_UPLOAD_PACK_H_
#define GRADMESH_COMMON_JOB_UPLOAD_PACK_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh {

inline constexpr int64_t kLargestPackedFile = 8 << 20;

// Returns the path of a pack whose index names files relative to `folder`.
std::string UploadPackPath(std::string_view folder, int number);

std::string UploadPackBytes(const v1::UploadPack& index, std::string_view contents);

// Reads the index of each of the job's packs, and returns `files` with the packed files added at
// their paths. A file that was also uploaded by itself, or in a pack of a lower number, is taken
// from there. `files` must outlive the result.
absl::StatusOr<std::unique_ptr<FileSystem>> WithPackedFiles(FileSystem& files,
                                                            const v1::FileAccess& access);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_UPLOAD_PACK_H_
