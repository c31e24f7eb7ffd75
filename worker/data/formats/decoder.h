// Converts text encodings with ICU.

#ifndef GRADMESH_WORKER_DATA_FORMATS_DECODER_H_
#define GRADMESH_WORKER_DATA_FORMATS_DECODER_H_

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"

struct UConverter;

namespace gradmesh::data {

// Turns the bytes of one file into valid UTF-8, piece by piece. A byte order mark decides their
// encoding; without one the stated encoding applies, and by default UTF-8.
class Decoder {
 public:
  explicit Decoder(const std::string& stated) : encoding_(stated.empty() ? "UTF-8" : stated) {}

  // Appends the decoded piece to `text`; after an error, it has appended all up to the bad byte. An
  // empty piece marks the end of the file.
  absl::Status Decode(std::string_view piece, std::string& text);

 private:
  using Converter = std::unique_ptr<UConverter, void (*)(UConverter*)>;

  absl::Status Start(std::string_view head);

  std::string encoding_;
  Converter from_ = {nullptr, nullptr};
  Converter to_ = {nullptr, nullptr};
  std::array<char16_t, 1024> pivot_ = {};
  char16_t* pivot_source_ = pivot_.data();
  char16_t* pivot_target_ = pivot_.data();
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_DECODER_H_
