#ifndef GRADMESH_WORKER_DATA_FORMATS_DECODER_H_
#define GRADMESH_WORKER_DATA_FORMATS_DECODER_H_

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"

struct UConverter;

namespace gradmesh::data {

// Turns the bytes of a file into UTF-8, piece by piece. A byte order mark decides first, and then
// the stated encoding. Otherwise it is UTF-16 by its zero bytes, or else the first piece that is
// not ASCII decides between UTF-8 and Windows-1252.
class Decoder {
 public:
  // With `prefers_utf8`, text that is plainly UTF-8 is not read in the stated encoding.
  Decoder(std::string stated, bool prefers_utf8)
      : stated_(std::move(stated)), prefers_utf8_(prefers_utf8) {}

  // Appends to `text`, after an error up to the fault. No piece is empty but the last. UTF-8 passes
  // unchecked, so that a stray byte costs only its row.
  absl::Status Decode(std::string_view piece, std::string& text);

  bool has_guessed() const { return has_guessed_; }

 private:
  using Converter = std::unique_ptr<UConverter, void (*)(UConverter*)>;

  absl::Status Start(std::string_view head);
  absl::Status Choose(const std::string& encoding);
  absl::Status Convert(std::string_view piece, std::string& text);

  const std::string stated_;
  const bool prefers_utf8_;
  bool has_started_ = false;
  bool has_guessed_ = false;
  std::string encoding_;  // Empty while all has been ASCII.
  Converter from_ = {nullptr, nullptr};
  Converter to_ = {nullptr, nullptr};
  std::array<char16_t, 1024> pivot_ = {};
  char16_t* pivot_source_ = pivot_.data();
  char16_t* pivot_target_ = pivot_.data();
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_DECODER_H_
