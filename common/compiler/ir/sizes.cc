#include "common/compiler/ir/sizes.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace gradmesh {
namespace {

// This limit also bounds the depth of the parser's recursion.
constexpr size_t kLongestExpression = 2000;

// Every other character belongs to a number, a keyword or a name such as T or x.shape[1].
constexpr std::string_view kSeparators = " +-*/%(),<>=!";

// Evaluates an expression by recursive descent, and meanwhile rewrites it with its names replaced.
class Evaluator {
 public:
  Evaluator(std::string_view text, const std::map<std::string, Dim>& names)
      : rest_(text), names_(names) {}

  std::optional<Dim> Run() && {
    const int64_t size = Sum();
    if (is_bad_ || !rest_.empty()) return std::nullopt;
    return Dim(std::max<int64_t>(0, size), varies_ ? std::move(written_) : "");
  }

  bool IsTrue() && { return Disjunction() != 0 && !is_bad_ && rest_.empty(); }

 private:
  int64_t Disjunction() {
    int64_t result = Conjunction();
    while (TakeText("or ")) result = Conjunction() != 0 || result != 0 ? 1 : 0;
    return result;
  }

  int64_t Conjunction() {
    int64_t result = Comparison();
    while (TakeText("and ")) result = Comparison() != 0 && result != 0 ? 1 : 0;
    return result;
  }

  int64_t Comparison() {
    const int64_t left = Sum();
    for (const std::string_view sign : {"==", "!=", "<=", ">=", "<", ">"}) {
      if (!TakeText(sign)) continue;
      const int64_t right = Sum();
      if (sign == "!=") return left != right ? 1 : 0;
      return absl::StrContains(sign, left < right ? '<' : left > right ? '>' : '=') ? 1 : 0;
    }
    return left;
  }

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
    if (Take("(") != 0) return Closed(Disjunction());
    const std::string word(rest_.substr(0, rest_.find_first_of(kSeparators)));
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
    if (word.starts_with('U') && Take("(") != 0) {
      varies_ = true;
      return Closed(Sum());
    }
    is_bad_ |= !absl::SimpleAtoi(word, &number);
    return number;
  }

  int64_t Closed(int64_t number) {
    is_bad_ |= Take(")") == 0;
    return number;
  }

  // Consumes and returns the next character if it is one of `signs`. Otherwise returns 0.
  char Take(std::string_view signs) {
    for (const char& sign : signs) {
      if (TakeText({&sign, 1})) return sign;
    }
    return 0;
  }

  bool TakeText(std::string_view text) {
    while (absl::ConsumePrefix(&rest_, " ")) written_ += ' ';
    if (!absl::ConsumePrefix(&rest_, text)) return false;
    written_ += text;
    return true;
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

bool Holds(std::string_view condition, const std::map<std::string, Dim>& names) {
  return condition.size() <= kLongestExpression && Evaluator(condition, names).IsTrue();
}

std::vector<std::string> NamesIn(std::string_view expression) {
  std::vector<std::string> names;
  if (expression.size() > kLongestExpression) return names;
  for (const std::string_view word :
       absl::StrSplit(expression, absl::ByAnyChar(kSeparators), absl::SkipEmpty())) {
    const bool is_keyword = word == "min" || word == "max" || word == "and" || word == "or";
    if (is_keyword || std::ranges::all_of(word, absl::ascii_isdigit)) continue;
    if (std::ranges::count(names, word) == 0) names.emplace_back(word);
  }
  return names;
}

}  // namespace gradmesh
