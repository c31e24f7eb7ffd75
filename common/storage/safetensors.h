#ifndef GRADMESH_COMMON_STORAGE_SAFETENSORS_H_
#define GRADMESH_COMMON_STORAGE_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/box.h"
#include "common/storage/file_system.h"

// The safetensors format, read and written a slice at a time, so that no process needs to hold a
// whole tensor.
namespace gradmesh::safetensors {

struct Entry {
  std::string type;  // Such as "F32".
  std::vector<int64_t> shape;
  int64_t offset = 0;  // From the start of the file.
};

using Index = std::map<std::string, Entry>;
using Metadata = std::map<std::string, std::string>;

// 0 for an unknown type.
int64_t ElementBytes(std::string_view type);

// The types that weights may have. A file may also hold unused tensors of others.
bool IsLoadableFloat(std::string_view type);
bool IsLoadableInteger(std::string_view type);

// INVALID_ARGUMENT unless the header is well formed and every tensor lies within the file.
absl::StatusOr<Index> ReadIndex(const File& file, Metadata* metadata = nullptr);

// Gives each entry its offset, and returns the bytes that start such a file.
std::string LayOut(Index& index, const Metadata& metadata = {});

// The bytes are those of the box alone, in row-major order.
absl::Status ReadSlice(const File& file, const Entry& entry, const Box& box, char* bytes);
absl::Status WriteSlice(File& file, const Entry& entry, const Box& box, const char* bytes);

}  // namespace gradmesh::safetensors

#endif  // GRADMESH_COMMON_STORAGE_SAFETENSORS_H_
