#include "worker/data/features/tokenizer.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/class_key.h"
#include "unicode/brkiter.h"
#include "unicode/casemap.h"
#include "unicode/normalizer2.h"
#include "unicode/uchar.h"
#include "unicode/utext.h"

namespace gradmesh::data {
namespace {

UChar32 NextCharacter(std::string_view text, size_t& at) {
  UChar32 character = 0;
  U8_NEXT_UNSAFE(reinterpret_cast<const uint8_t*>(text.data()), at, character);
  return character;
}

absl::StatusOr<std::string_view> TextOf(const Cell& cell, RowBlock& block) {
  switch (cell.kind()) {
    case Cell::Kind::kMissing:
      return std::string_view();
    case Cell::Kind::kText: {
      if (IsAscii(cell.text())) return cell.text();
      if (!IsUtf8(cell.text())) return cell.Unexpected("UTF-8 text");
      std::string composed;
      icu::StringByteSink sink(&composed);
      UErrorCode error = U_ZERO_ERROR;
      icu::Normalizer2::getNFCInstance(error)->normalizeUTF8(0, cell.text(), sink, nullptr, error);
      return block.Keep(composed);
    }
    case Cell::Kind::kInteger:
      return block.Keep(absl::StrCat(cell.integer()));
    case Cell::Kind::kFlag:
      return cell.integer() != 0 ? "true" : "false";
    case Cell::Kind::kReal:
      if (std::isnan(cell.real())) return std::string_view();
      if (std::abs(cell.real()) < 0x1p53) return block.Keep(FormatNumber(cell.real()));
      return cell.Unexpected("a number that can be told from its neighbours; write it as text");
    default:
      return cell.Unexpected("text or a number");
  }
}

std::string Lowercase(std::string_view text) {
  if (IsAscii(text)) return absl::AsciiStrToLower(text);
  std::string lower;
  icu::StringByteSink sink(&lower);
  UErrorCode error = U_ZERO_ERROR;
  icu::CaseMap::utf8ToLower("", 0, text, sink, nullptr, error);
  return lower;
}

void SplitAtSpaces(std::string_view text, std::vector<std::string_view>& tokens) {
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t end = at;
    if (u_isUWhiteSpace(NextCharacter(text, at)) == 0) continue;
    if (end > start) tokens.push_back(text.substr(start, end - start));
    start = at;
  }
  if (start < text.size()) tokens.push_back(text.substr(start));
}

// Emoji and the signs of currencies say as much as words do.
bool IsSymbol(std::string_view token) {
  size_t at = 0;
  return (U_GET_GC_MASK(NextCharacter(token, at)) & (U_GC_SO_MASK | U_GC_SC_MASK)) != 0;
}

// Splits by Unicode's rules, and by ICU's dictionaries for scripts that write no spaces.
absl::Status SplitAtBoundaries(std::string_view text, bool into_words,
                               std::vector<std::string_view>& tokens) {
  thread_local std::array<std::unique_ptr<icu::BreakIterator>, 2> kept;
  std::unique_ptr<icu::BreakIterator>& boundaries = kept[into_words ? 1 : 0];
  UErrorCode error = U_ZERO_ERROR;
  if (boundaries == nullptr) {
    const auto make = into_words ? icu::BreakIterator::createWordInstance
                                 : icu::BreakIterator::createCharacterInstance;
    boundaries.reset(make(icu::Locale::getRoot(), error));
  }
  const icu::LocalUTextPointer view(
      utext_openUTF8(nullptr, text.data(), static_cast<int64_t>(text.size()), &error));
  if (U_SUCCESS(error)) boundaries->setText(view.getAlias(), error);
  if (U_FAILURE(error)) return BadInput("ICU cannot split this text: ", u_errorName(error));
  for (int32_t start = 0, end = 0; (end = boundaries->next()) != icu::BreakIterator::DONE;
       start = end) {
    const std::string_view token = text.substr(start, end - start);
    if (!into_words || boundaries->getRuleStatus() != UBRK_WORD_NONE || IsSymbol(token)) {
      tokens.push_back(token);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string_view> WordOf(const Cell& cell, RowBlock& block) {
  const std::string_view text = cell.text();
  // Python and spreadsheets each have their own way to write these.
  if (text == "True" || text == "TRUE") return "true";
  if (text == "False" || text == "FALSE") return "false";
  return TextOf(cell, block);
}

std::string_view WithoutCommaZeros(std::string_view word, const NumberMarks& marks) {
  if (marks.decimal != ',') return word;
  const size_t comma = word.find_last_not_of('0');
  const bool ends_in_zeros = comma > 0 && comma < word.size() - 1 && word[comma] == ',';
  return ends_in_zeros && ParseNumber(word, marks) ? word.substr(0, comma) : word;
}

std::string_view CategoryKey(std::string_view word, RowBlock& block) {
  const NumberMarks& marks = block.file().marks;
  // Beside decimal commas, a point sets thousands apart.
  if (marks.decimal == ',' && word.ends_with(".000")) return word;
  std::string storage;
  const std::string_view key = ClassKey(WithoutCommaZeros(word, marks), storage);
  return storage.empty() ? key : block.Keep(key);
}

absl::Status Tokenize(const Cell& cell, const v1::Feature::Text& options, RowBlock& block,
                      std::vector<std::string_view>& tokens) {
  GM_ASSIGN_OR_RETURN(std::string_view text, TextOf(cell, block));
  if (text.empty()) return absl::OkStatus();
  if (options.lowercase()) text = block.Keep(Lowercase(text));
  if (options.split() == "whitespace") {
    SplitAtSpaces(text, tokens);
    return absl::OkStatus();
  }
  const bool into_words = options.split() == "words";
  if (into_words && !IsAscii(text)) text = block.Keep(absl::StrReplaceAll(text, {{"\u2019", "'"}}));
  return SplitAtBoundaries(text, into_words, tokens);
}

}  // namespace gradmesh::data
