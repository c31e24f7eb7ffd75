#include "common/compiler/ir/sizes.h"

#include <algorithm>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/compiler/ir/arithmetic.h"

namespace gradmesh {
namespace {

// This limit also bounds the depth of the parser's recursion.
constexpr size_t kLongestExpression = 2000;

// Every other character belongs to a number, a keyword or a name such as T or x.shape[1].
constexpr std::string_view kSeparators = " +-*/%(),<>=!";

bool IsNumeral(std::string_view word) {
  return word.find_first_not_of("0123456789.") == std::string_view::npos;
}

// Evaluates an expression by recursive descent, and meanwhile rewrites it with its names replaced.
class Evaluator {
 public:
  Evaluator(std::string_view text, const std::map<std::string, Dim>& names)
      : rest_(text), names_(names) {}

  std::optional<Dim> Run() && {
    const HostNumber size = Sum();
    if (is_bad_ || !rest_.empty() || !std::holds_alternative<int64_t>(size)) return std::nullopt;
    return Dim(std::max<int64_t>(0, std::get<int64_t>(size)), varies_ ? std::move(written_) : "");
  }

  bool IsTrue() && { return AsReal(Disjunction()) != 0 && !is_bad_ && rest_.empty(); }

 private:
  static HostNumber Truth(bool is_true) { return int64_t{is_true ? 1 : 0}; }

  HostNumber Disjunction() {
    HostNumber result = Conjunction();
    while (TakeText("or ")) result = Truth(AsReal(Conjunction()) != 0 || AsReal(result) != 0);
    return result;
  }

  HostNumber Conjunction() {
    HostNumber result = Comparison();
    while (TakeText("and ")) result = Truth(AsReal(Comparison()) != 0 && AsReal(result) != 0);
    return result;
  }

  HostNumber Comparison() {
    const HostNumber left = Sum();
    for (const std::string_view sign : {"==", "!=", "<=", ">=", "<", ">"}) {
      if (!TakeText(sign)) continue;
      const double excess = AsReal(Apply("sub", left, Sum()));
      if (sign == "!=") return Truth(excess != 0);
      return Truth(absl::StrContains(sign, excess < 0 ? '<' : excess > 0 ? '>' : '='));
    }
    return left;
  }

  HostNumber Sum() {
    HostNumber sum = Product();
    while (const char sign = Take("+-")) sum = Apply(sign == '+' ? "add" : "sub", sum, Product());
    return sum;
  }

  HostNumber Product() {
    HostNumber product = Factor();
    while (const char sign = Take("*/%")) {
      product = Apply(sign == '*' ? "mul" : sign == '/' ? "floordiv" : "mod", product, Factor());
    }
    return product;
  }

  HostNumber Factor() {
    if (Take("-") != 0) return Apply("sub", int64_t{0}, Factor());
    if (Take("(") != 0) return Closed(Disjunction());
    const std::string word(rest_.substr(0, rest_.find_first_of(kSeparators)));
    rest_.remove_prefix(word.size());
    if (const auto name = names_.find(word); name != names_.end()) {
      varies_ |= name->second.varies();
      written_ += name->second.ToString();
      return int64_t{name->second.size};
    }
    written_ += word;
    if (!IsNumeral(word)) return Call(word);
    if (absl::StrContains(word, '.')) {
      double real = 0;
      is_bad_ |= !absl::SimpleAtod(word, &real);
      return real;
    }
    int64_t integer = 0;
    is_bad_ |= !absl::SimpleAtoi(word, &integer);
    return integer;
  }

  HostNumber Call(std::string_view function) {
    if (function.starts_with('U') && Take("(") != 0) {
      varies_ = true;
      return Closed(Sum());
    }
    const int operands = CountOperands(function);
    if (operands == 0 || Take("(") == 0) {
      is_bad_ = true;
      return int64_t{0};
    }
    const HostNumber first = Sum();
    if (operands == 1) return Closed(Apply(function, first, int64_t{0}));
    is_bad_ |= Take(",") == 0;
    return Closed(Apply(function, first, Sum()));
  }

  HostNumber Apply(std::string_view function, HostNumber a, HostNumber b) {
    const std::optional<HostNumber> result = ComputeOnHost(function, a, b);
    is_bad_ |= !result.has_value();
    return result.value_or(HostNumber(int64_t{0}));
  }

  HostNumber Closed(HostNumber number) {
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
    const bool is_keyword = CountOperands(word) > 0 || word == "and" || word == "or";
    if (is_keyword || IsNumeral(word)) continue;
    if (std::ranges::count(names, word) == 0) names.emplace_back(word);
  }
  return names;
}

}  // namespace gradmesh
