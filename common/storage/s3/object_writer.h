#ifndef GRADMESH_COMMON_STORAGE_S3_OBJECT_WRITER_H_
#define GRADMESH_COMMON_STORAGE_S3_OBJECT_WRITER_H_

#include <memory>

#include "common/storage/file_system.h"
#include "common/storage/s3/client.h"

namespace gradmesh::s3 {

// Begins an object. A small one is sent by Commit. A large one is a multipart upload, whose parts
// are sent in the background, several at once, and which is aborted unless it is committed.
absl::StatusOr<std::unique_ptr<Writer>> CreateObject(Object object, int64_t expected_bytes);

}  // namespace gradmesh::s3

#endif  // GRADMESH_COMMON_STORAGE_S3_OBJECT_WRITER_H_
