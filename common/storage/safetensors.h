// The safetensors format, read and written a slice at a time, so that no process needs to hold a
// whole tensor.

#ifndef GRADMESH_COMMON_STORAGE_SAFETENSORS_H_
#define GRADMESH_COMMON_STORAGE_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/status/statusor.h"
#include "common/base/box.h"
#include "common/storage/file_system.h"

namespace gradmesh::safetensors {

// One tensor in a file.
struct Entry {
  std::string type;  // A dtype, such as "F32".
  std::vector<int64_t> shape;
  int64_t offset = 0;  // The offset counts bytes from the start of the file.
};

using Index = std::map<std::string, Entry>;
using Metadata = std::map<std::string, std::string>;

// Returns the size of one element of a dtype, or 0 if the dtype is unknown.
int64_t ElementBytes(std::string_view type);
int64_t BytesOf(const Entry& entry);

// Weights can be loaded only from these types. A file may also hold unused tensors of others.
bool IsLoadableFloat(std::string_view type);
bool IsLoadableInteger(std::string_view type);

// Reads the header. Returns INVALID_ARGUMENT unless it is well formed and every tensor lies within
// the file.
absl::StatusOr<Index> ReadIndex(const File& file, Metadata* metadata = nullptr);

// Assigns each entry its offset, and returns the header to write at the start of the file.
std::string LayOut(Index& index, const Metadata& metadata = {});

// Returns the names of tensors that have been laid out, in the order of their bytes.
std::vector<std::string> InFileOrder(const Index& index);

// Reads one box of a tensor. `bytes` gets the box's elements alone, in row-major order and in the
// entry's type.
absl::Status ReadSlice(const File& file, const Entry& entry, const Box& box, char* bytes);

// The format has no checksum, so gradmesh stores one under this key of the metadata. It is the
// CRC-32C of the whole file with the value's eight hexadecimal digits set to 0.
inline constexpr const char* kChecksumKey = "gradmesh_crc32c";

// Writes a file with that checksum. The caller appends the bytes of the tensors InFileOrder.
class FileWriter {
 public:
  static absl::StatusOr<FileWriter> Create(FileSystem& files, const std::string& path, Index index,
                                           Metadata metadata);

  absl::Status Append(std::string_view bytes);
  absl::Status Commit();

 private:
  std::unique_ptr<Writer> writer_;
  Index index_;
  Metadata metadata_;
  absl::crc32c_t checksum_{0};
};

// The CRC of each tensor that a caller has already read from a file, by the tensor's name.
using TensorCrcs = std::map<std::string, absl::crc32c_t>;

// Reads a file that a FileWriter has written, and returns DATA_LOSS if it has changed. Any other
// file passes unread, also one that another program has saved with the metadata of ours. If `known`
// has every tensor of a sound file, only its header is read.
absl::Status VerifyChecksum(const File& file, const TensorCrcs& known = {});

}  // namespace gradmesh::safetensors

#endif  // GRADMESH_COMMON_STORAGE_SAFETENSORS_H_
