// The CSV tokenizer, which splits text into rows and fields without copying it.

#ifndef GRADMESH_WORKER_DATA_FORMATS_CSV_SCANNER_H_
#define GRADMESH_WORKER_DATA_FORMATS_CSV_SCANNER_H_

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "absl/strings/str_replace.h"

namespace gradmesh::data {

struct CsvField {
  std::string Unescaped() const {
    return is_quoted ? absl::StrReplaceAll(text, {{"\"\"", "\""}}) : std::string(text);
  }

  std::string_view text;  // This excludes the enclosing quotes.
  bool is_quoted = false;
};

// Scans text that ends in "\n" and outlives the scanner. A quote opens only at the start of a
// field, and one that closes before the field's end is part of the text.
class CsvScanner {
 public:
  enum class Ending {
    kWhole,
    kUnclosed,
    // A quote closes on a later line in the middle of a field, so it has swallowed other rows.
    kRunsOn,
  };

  // An empty delimiter makes each row one field, and a space stands for any run of spaces and tabs.
  CsvScanner(std::string_view text, std::string_view delimiter, bool has_quotes)
      : start_(text.data()),
        at_(start_),
        end_(start_ + text.size()),
        delimiter_(delimiter),
        first_(delimiter.empty() ? '\n' : delimiter[0]),
        by_spaces_(delimiter == " "),
        has_quotes_(has_quotes) {}

  bool is_done() const { return at_ == end_; }
  size_t offset() const { return at_ - start_; }
  // Returns the number of line ends that the scanner has passed.
  int64_t lines() const { return lines_; }

  // Calls `take` with each field of the next row. After any result but kWhole, the scanner must not
  // be used again.
  template <typename Take>
  Ending ScanRow(Take take) {
    for (const char* at = at_;; at += delimiter_.size()) {
      const bool is_first = at == at_;
      while (by_spaces_ ? IsDelimiter(at) : *at == ' ' && !IsDelimiter(at)) ++at;
      const char* const begin = at;
      if (*at == '"' && has_quotes_) {
        const char* const close = FindClosingQuote(at + 1);
        if (close == nullptr) return Ending::kUnclosed;
        const int64_t inner_lines = std::count(at, close, '\n');
        lines_ += inner_lines;
        for (at = close + 1; *at == ' ' && !IsDelimiter(at);) ++at;
        if (IsFieldEnd(at)) {
          take(CsvField{{begin + 1, close}, /*is_quoted=*/true});
        } else if (inner_lines > 0) {
          return Ending::kRunsOn;
        } else {
          take(CsvField{{begin, at = FindFieldEnd(at)}});
        }
      } else if (!by_spaces_ || is_first || *at != '\n') {
        take(CsvField{{begin, at = FindFieldEnd(at)}});
      }
      if (*at != '\n') continue;
      at_ = at + 1;
      ++lines_;
      return Ending::kWhole;
    }
  }

 private:
  bool IsDelimiter(const char* at) const {
    if (*at != first_) return by_spaces_ && *at == '\t';
    return delimiter_.size() == 1 || std::string_view(at, end_).starts_with(delimiter_);
  }
  bool IsFieldEnd(const char* at) const { return *at == '\n' || IsDelimiter(at); }

  const char* FindFieldEnd(const char* at) const {
    while (!IsFieldEnd(at)) ++at;
    return at;
  }

  const char* FindClosingQuote(const char* at) const {
    for (;; at += 2) {
      at = static_cast<const char*>(std::memchr(at, '"', end_ - at));
      if (at == nullptr || at[1] != '"') return at;
    }
  }

  const char* const start_;
  const char* at_;
  const char* const end_;
  const std::string_view delimiter_;
  const char first_;
  const bool by_spaces_;
  const bool has_quotes_;
  int64_t lines_ = 0;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_CSV_SCANNER_H_
