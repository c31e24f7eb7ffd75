#ifndef GRADMESH_COMMON_STORAGE_S3_OBJECT_LOCK_H_
#define GRADMESH_COMMON_STORAGE_S3_OBJECT_LOCK_H_

#include <memory>
#include <string>

#include "common/storage/file_system.h"
#include "common/storage/s3/client.h"

namespace gradmesh::s3 {

// Implements FileSystem::Lock as a lease, on S3's conditional writes. The holder keeps rewriting
// the object. Another process watches the object's time, and takes it over if that stands still, so
// no clocks have to agree.
absl::StatusOr<std::unique_ptr<FileLock>> LockObject(const Object& object,
                                                     const std::string& owner);

}  // namespace gradmesh::s3

#endif  // GRADMESH_COMMON_STORAGE_S3_OBJECT_LOCK_H_
