#include "worker/data/formats/cell.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh::data {

std::string_view Trimmed(std::string_view text) {
  constexpr std::array<std::string_view, 5> kWideSpaces = {"\u00a0", "\u202f", "\u3000", "\u200b",
                                                           "\ufeff"};
  for (size_t before = 0; text.size() != before;) {
    before = text.size();
    text = absl::StripAsciiWhitespace(text);
    for (const std::string_view space : kWideSpaces) {
      text = absl::StripSuffix(absl::StripPrefix(text, space), space);
    }
  }
  return text;
}

Cell Cell::Member(std::string_view name) const {
  for (size_t i = 0; kind_ == Kind::kObject && i < size_; i += 2) {
    if (items()[i].text() == name) return items()[i + 1];
  }
  return {};
}

absl::Status Cell::Unexpected(std::string_view expected) const {
  const auto describe = [&]() -> std::string {
    switch (kind_) {
      case Kind::kText:
        return Quoted(text());
      case Kind::kInteger:
        return absl::StrCat(integer());
      case Kind::kReal:
        return FormatNumber(real());
      case Kind::kFlag:
        return integer() != 0 ? "true" : "false";
      case Kind::kList:
        return absl::StrCat("a list of ", size_);
      case Kind::kObject:
        return "an object";
      case Kind::kMedia:
        return "an image or sound file";
      case Kind::kMissing:
        break;
    }
    return "no value";
  };
  return BadInput("found ", describe(), ", but expected ", expected);
}

}  // namespace gradmesh::data
