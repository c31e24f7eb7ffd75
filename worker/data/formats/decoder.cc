#include "worker/data/formats/decoder.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "unicode/ucnv.h"
#include "unicode/utf8.h"

namespace gradmesh::data {
namespace {

constexpr char kUtf8[] = "UTF-8";
constexpr char kWestern[] = "windows-1252";

// Of the bytes beyond ASCII.
struct Census {
  int64_t characters = 0;  // Of UTF-8.
  int64_t strays = 0;
  // Those that Western text does not explain: unassigned ones, and those after two others.
  int64_t foreign = 0;
  size_t first = 0;
  size_t first_character = 0;
};

Census CensusOf(std::string_view text) {
  Census census;
  if (IsAscii(text)) return census;
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  for (int64_t at = 0, run = 0; at < std::ssize(text);) {
    const int64_t start = at;
    UChar32 character = 0;
    U8_NEXT(bytes, at, std::ssize(text), character);  // NOLINT(bugprone-inc-dec-in-conditions)
    if (bytes[start] < 0x80) {
      run = 0;
      continue;
    }
    if (census.characters + census.strays == 0) census.first = start;
    if (character < 0) {
      ++census.strays;
    } else if (census.characters++ == 0) {
      census.first_character = start;
    }
    run += at - start;
    census.foreign += run > 2 || std::strchr("\x81\x8d\x8f\x90\x9d", bytes[start]) != nullptr;
  }
  return census;
}

// Empty if it has no byte order mark.
std::string MarkedEncoding(std::string_view head) {
  UErrorCode error = U_ZERO_ERROR;
  head = head.substr(0, 4);
  const char* name =
      ucnv_detectUnicodeSignature(head.data(), static_cast<int32_t>(head.size()), nullptr, &error);
  const std::string found = name == nullptr ? "" : name;
  return found.starts_with("UTF-") && found != "UTF-7" ? found : "";
}

// Empty unless the zero bytes are those of UTF-16.
std::string UnmarkedUtf16(std::string_view head) {
  head = head.substr(0, 1000);
  std::array<size_t, 2> zeros = {};
  for (size_t at = 0; at < head.size(); ++at) zeros[at % 2] += head[at] == '\0';
  const auto [fewer, more] = std::minmax(zeros[0], zeros[1]);
  if (more * 8 <= head.size() || fewer * 8 > more) return "";
  return zeros[1] > zeros[0] ? "UTF-16LE" : "UTF-16BE";
}

}  // namespace

absl::Status Decoder::Decode(std::string_view piece, std::string& text) {
  if (!std::exchange(has_started_, true)) GM_RETURN_IF_ERROR(Start(piece));
  if (encoding_.empty() || has_guessed_) {
    const Census census = CensusOf(piece);
    if (has_guessed_ && census.characters > 0) {
      GM_RETURN_IF_ERROR(Convert(piece.substr(0, census.first_character), text));
      return BadInput("this looks like UTF-8, but earlier text is not; save the file in one ",
                      "encoding, or state it in data.encoding");
    }
    if (census.characters > 0) {
      encoding_ = kUtf8;
    } else if (census.strays > 0 && encoding_.empty()) {
      if (stated_.empty() && census.foreign * 8 > census.strays) {
        text += piece.substr(0, census.first);
        return BadInput("this is not UTF-8, and does not look like Windows-1252; state its ",
                        "encoding in data.encoding, such as windows-1251 or shift_jis");
      }
      has_guessed_ = stated_.empty();
      GM_RETURN_IF_ERROR(Choose(has_guessed_ ? kWestern : stated_));
    }
  }
  if (from_ != nullptr) return Convert(piece, text);
  text += piece;
  return absl::OkStatus();
}

absl::Status Decoder::Start(std::string_view head) {
  std::string encoding = MarkedEncoding(head);
  if (encoding.empty() && !prefers_utf8_) encoding = stated_;
  if (encoding.empty()) encoding = UnmarkedUtf16(head);
  return encoding.empty() ? absl::OkStatus() : Choose(encoding);
}

absl::Status Decoder::Choose(const std::string& encoding) {
  encoding_ = encoding;
  UErrorCode error = U_ZERO_ERROR;
  // ICU would take a path for the name of a file with a converter.
  const bool is_name = encoding.find_first_of("/.,") == std::string::npos;
  if (is_name) from_ = {ucnv_open(encoding.c_str(), &error), ucnv_close};
  to_ = {ucnv_open(kUtf8, &error), ucnv_close};
  if (from_ == nullptr || to_ == nullptr) {
    return BadInput("data.encoding is ", Quoted(encoding), ", which is no known encoding; some ",
                    "are utf-8, utf-16le, windows-1252 and shift_jis");
  }
  ucnv_setToUCallBack(from_.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &error);
  if (ucnv_getType(from_.get()) == UCNV_UTF8) from_.reset();
  return absl::OkStatus();
}

absl::Status Decoder::Convert(std::string_view piece, std::string& text) {
  const char* source = piece.empty() ? "" : piece.data();
  const char* const source_end = source + piece.size();
  UErrorCode error = U_BUFFER_OVERFLOW_ERROR;
  while (error == U_BUFFER_OVERFLOW_ERROR) {
    const size_t done = text.size();
    text.resize(done + piece.size() + pivot_.size());
    char* target = text.data() + done;
    error = U_ZERO_ERROR;
    ucnv_convertEx(to_.get(), from_.get(), &target, text.data() + text.size(), &source, source_end,
                   pivot_.data(), &pivot_source_, &pivot_target_, pivot_.data() + pivot_.size(),
                   /*reset=*/0, /*flush=*/static_cast<UBool>(piece.empty()), &error);
    text.resize(target - text.data());
  }
  if (U_SUCCESS(error)) return absl::OkStatus();
  return BadInput("from about here, this is not ", Printable(encoding_),
                  " text; see data.encoding");
}

}  // namespace gradmesh::data
