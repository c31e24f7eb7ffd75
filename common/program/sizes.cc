#include "common/program/sizes.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace gradmesh {
namespace {

// It bounds the depth of the recursion too.
constexpr size_t kLongestExpression = 2000;

// Reads an expression, and writes it again with its names replaced.
class Evaluator {
 public:
  Evaluator(std::string_view text, const std::map<std::string, Dim>& names)
      : rest_(text), names_(names) {}

  std::optional<Dim> Run() && {
    const int64_t size = Sum();
    if (is_bad_ || !rest_.empty()) return std::nullopt;
    return Dim(std::max<int64_t>(0, size), varies_ ? std::move(written_) : "");
  }

 private:
  int64_t Sum() {
    int64_t sum = Product();
    while (const char sign = Take("+-")) {
      const int64_t term = Product();
      is_bad_ |= sign == '+' ? __builtin_add_overflow(sum, term, &sum)
                             : __builtin_sub_overflow(sum, term, &sum);
    }
    return sum;
  }

  int64_t Product() {
    int64_t product = Factor();
    while (const char sign = Take("*/%")) {
      const int64_t factor = Factor();
      if (sign == '*') {
        is_bad_ |= __builtin_mul_overflow(product, factor, &product);
      } else if (factor > 0) {
        const int64_t remainder = product % factor;
        product = sign == '%' ? remainder + (remainder < 0 ? factor : 0)
                              : product / factor - (remainder < 0 ? 1 : 0);
      } else {
        is_bad_ = true;
      }
    }
    return product;
  }

  int64_t Factor() {
    int64_t number = 0;
    if (Take("-") != 0) {
      is_bad_ |= __builtin_sub_overflow(0, Factor(), &number);
      return number;
    }
    if (Take("(") != 0) return Closed(Sum());
    const auto* const end =
        std::ranges::find_if(rest_, [](char c) { return !absl::ascii_isalnum(c) && c != '_'; });
    const std::string word(rest_.begin(), end);
    rest_.remove_prefix(word.size());
    if (const auto name = names_.find(word); name != names_.end()) {
      varies_ |= name->second.varies();
      written_ += name->second.ToString();
      return name->second.size;
    }
    written_ += word;
    if ((word == "min" || word == "max") && Take("(") != 0) {
      const int64_t first = Sum();
      is_bad_ |= Take(",") == 0;
      const int64_t second = Closed(Sum());
      return word == "min" ? std::min(first, second) : std::max(first, second);
    }
    is_bad_ |= !absl::SimpleAtoi(word, &number);
    return number;
  }

  int64_t Closed(int64_t number) {
    is_bad_ |= Take(")") == 0;
    return number;
  }

  // The next character if it is one of these, and else 0.
  char Take(std::string_view signs) {
    while (absl::ConsumePrefix(&rest_, " ")) written_ += ' ';
    if (rest_.empty() || signs.find(rest_[0]) == std::string_view::npos) return 0;
    written_ += rest_[0];
    rest_.remove_prefix(1);
    return written_.back();
  }

  std::string_view rest_;
  const std::map<std::string, Dim>& names_;
  std::string written_;
  bool varies_ = false;
  bool is_bad_ = false;
};

}  // namespace

Dim Substituted(const Dim& dim, const std::map<std::string, Dim>& names) {
  if (!dim.varies() || dim.symbol.size() > kLongestExpression) return dim;
  return Evaluator(dim.symbol, names).Run().value_or(dim);
}

}  // namespace gradmesh
