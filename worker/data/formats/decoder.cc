#include "worker/data/formats/decoder.h"

#include "common/base/status.h"
#include "common/base/text.h"
#include "unicode/ucnv.h"
#include "unicode/unistr.h"

namespace gradmesh::data {
namespace {

// Returns the encoding that a byte order mark names, or an empty string if there is none.
std::string MarkedEncoding(std::string_view head) {
  UErrorCode error = U_ZERO_ERROR;
  head = head.substr(0, 4);
  const char* name =
      ucnv_detectUnicodeSignature(head.data(), static_cast<int32_t>(head.size()), nullptr, &error);
  const std::string found = name == nullptr ? "" : name;
  return found.starts_with("UTF-") && found != "UTF-7" ? found : "";
}

}  // namespace

absl::Status Decoder::Decode(std::string_view piece, std::string& text) {
  if (from_ == nullptr) GM_RETURN_IF_ERROR(Start(piece));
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
  // The pivot buffer still holds the last characters before the bad byte. They are needed to report
  // the right line.
  icu::UnicodeString(pivot_source_, static_cast<int32_t>(pivot_target_ - pivot_source_))
      .toUTF8String(text);
  return BadInput("this is not ", Printable(encoding_), " text; save the file as UTF-8, or state ",
                  "its encoding in data.encoding, such as windows-1252 or shift_jis");
}

absl::Status Decoder::Start(std::string_view head) {
  if (const std::string marked = MarkedEncoding(head); !marked.empty()) encoding_ = marked;
  UErrorCode error = U_ZERO_ERROR;
  // ICU would take a path for the name of a file with a converter.
  const bool is_name = encoding_.find_first_of("/.,") == std::string::npos;
  if (is_name) from_ = {ucnv_open(encoding_.c_str(), &error), ucnv_close};
  to_ = {ucnv_open("UTF-8", &error), ucnv_close};
  if (from_ == nullptr || to_ == nullptr) {
    return BadInput("data.encoding is ", Quoted(encoding_), ", which is no known encoding; some ",
                    "are utf-8, utf-16le, windows-1252 and shift_jis");
  }
  ucnv_setToUCallBack(from_.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &error);
  return absl::OkStatus();
}

}  // namespace gradmesh::data
