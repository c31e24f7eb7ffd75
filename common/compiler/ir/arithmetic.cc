#include "common/compiler/ir/arithmetic.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gradmesh {
namespace {

std::optional<HostNumber> IfFinite(double real) {
  if (!std::isfinite(real)) return std::nullopt;
  return HostNumber(real);
}

std::optional<HostNumber> AsInteger(double whole) {
  if (std::isnan(whole) || std::abs(whole) >= 0x1p63) return std::nullopt;
  return HostNumber(static_cast<int64_t>(whole));
}

std::optional<HostNumber> ComputeWithReals(std::string_view function, double a, double b) {
  if (function == "add") return IfFinite(a + b);
  if (function == "sub") return IfFinite(a - b);
  if (function == "mul") return IfFinite(a * b);
  if (function == "min") return IfFinite(std::min(a, b));
  if (function == "max") return IfFinite(std::max(a, b));
  if (function == "truediv") return IfFinite(a / b);
  if (function == "pow") return IfFinite(std::pow(a, b));
  if (function == "sqrt") return IfFinite(std::sqrt(a));
  if (function == "log") return IfFinite(std::log(a));
  if (function == "log2") return IfFinite(std::log2(a));
  if (function == "floor") return AsInteger(std::floor(a));
  if (function == "ceil") return AsInteger(std::ceil(a));
  if (function == "trunc") return AsInteger(std::trunc(a));
  // A half rounds to the even neighbor.
  if (function == "round") return AsInteger(std::nearbyint(a));
  if (function != "mod" && function != "floordiv") return std::nullopt;
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return IfFinite(function == "mod" ? remainder : std::nearbyint((a - remainder) / b));
}

std::optional<HostNumber> ComputeWithIntegers(std::string_view function, int64_t a, int64_t b) {
  int64_t result = 0;
  bool fails = false;
  if (function == "add") {
    fails = __builtin_add_overflow(a, b, &result);
  } else if (function == "sub") {
    fails = __builtin_sub_overflow(a, b, &result);
  } else if (function == "mul") {
    fails = __builtin_mul_overflow(a, b, &result);
  } else if (function == "min" || function == "max") {
    result = function == "min" ? std::min(a, b) : std::max(a, b);
  } else if (function == "mod" || function == "floordiv") {
    if (b == 0 || (b == -1 && a == std::numeric_limits<int64_t>::min())) return std::nullopt;
    // A remainder has the sign of the divisor.
    const bool wraps = a % b != 0 && (a % b < 0) != (b < 0);
    result = function == "mod" ? a % b + (wraps ? b : 0) : a / b - (wraps ? 1 : 0);
  } else if (function == "pow" && b >= 0) {
    return AsInteger(std::pow(static_cast<double>(a), static_cast<double>(b)));
  } else {
    return ComputeWithReals(function, static_cast<double>(a), static_cast<double>(b));
  }
  if (fails) return std::nullopt;
  return HostNumber(result);
}

}  // namespace

int CountOperands(std::string_view function) {
  for (const std::string_view name :
       {"add", "sub", "mul", "floordiv", "mod", "min", "max", "truediv", "pow"}) {
    if (function == name) return 2;
  }
  for (const std::string_view name : {"floor", "ceil", "trunc", "round", "sqrt", "log", "log2"}) {
    if (function == name) return 1;
  }
  return 0;
}

std::optional<HostNumber> ComputeOnHost(std::string_view function, HostNumber a, HostNumber b) {
  if (std::holds_alternative<int64_t>(a) && std::holds_alternative<int64_t>(b)) {
    return ComputeWithIntegers(function, std::get<int64_t>(a), std::get<int64_t>(b));
  }
  return ComputeWithReals(function, AsReal(a), AsReal(b));
}

}  // namespace gradmesh
