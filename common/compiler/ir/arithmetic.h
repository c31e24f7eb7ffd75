#ifndef GRADMESH_COMMON_COMPILER_IR_ARITHMETIC_H_
#define GRADMESH_COMMON_COMPILER_IR_ARITHMETIC_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

// Computes with sizes as Python does. The compiler evaluates expressions with these functions and a
// rank runs gradmesh.arithmetic with them, so both round alike.
namespace gradmesh {

// A HostNumber is Python's int or float.
using HostNumber = std::variant<int64_t, double>;

inline double AsReal(HostNumber number) {
  return std::visit([](auto each) { return static_cast<double>(each); }, number);
}

// Returns 2 for add, sub, mul, floordiv, mod, min, max, truediv and pow; 1 for floor, ceil, trunc,
// round, sqrt, log and log2; and 0 for any other name.
int CountOperands(std::string_view function);

// A function of one operand ignores `b`. Returns nothing for an unknown function, an overflow or a
// result that is not a finite number.
std::optional<HostNumber> ComputeOnHost(std::string_view function, HostNumber a, HostNumber b);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_ARITHMETIC_H_
