"""Symbolic sizes: sympy expressions of the batch size B and the dynamic lengths T, T2, T3, ...

torch.export makes up new symbols in each trace. This module renames them consistently, and has the
arithmetic on sizes that the rest of the exporter uses.
"""

import functools
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod, ToFloat, TruncToInt

from gradmesh.errors import ExportError

type Size = sympy.Expr
type Shape = tuple[Size, ...]

ROWS = sympy.Symbol("B", integer=True, positive=True)
ONE = sympy.Integer(1)

_FUNCTIONS = {
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Min": "min",
    "Max": "max",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "FloatPow": "pow",
    "PowByNatural": "pow",
}
_FUNCTIONS_OF_ONE = {
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "OpaqueUnaryFn_log": "log",
    "OpaqueUnaryFn_log2": "log2",
}
_SIGNS = {"add": " + ", "sub": " - ", "mul": "*", "floordiv": "/", "mod": "%"}


class SizeNames:
    """Rewrites the sizes of one trace in the Program's symbols."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._known: dict[Size, Size] = {}
        self._equal = _equal_lengths(inputs)

    def size(self, traced: object) -> Size:
        size = self.traced(traced).xreplace(self._known)
        return sympy.sympify(size).replace(TruncToInt, _truncated)

    def traced(self, size: object) -> Size:
        """Returns a size as an expression in the trace's own symbols."""
        if isinstance(size, torch.SymInt | torch.SymFloat):
            size = size.node.expr
        return sympy.sympify(size).xreplace(self._equal)

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.size, tensor.shape))

    def is_known(self, size: Size) -> bool:
        return bool(size.free_symbols <= self._known.keys())

    def learn(self, size: Size, name: Size) -> None:
        """Records that the traced `size` is called `name` in the Program."""
        # If the module splits a length in two, tracing rewrites it as 2*s, so this solves for s.
        for symbol in size.free_symbols - self._known.keys():
            offset, factor = size.subs(symbol, 0), size.coeff(symbol)
            if offset.is_Integer and factor.is_Integer and factor > 0:
                part = name - offset
                self._known[symbol] = part if factor == 1 else FloorDiv(part, factor)


def name_sizes(inputs_of_traces: Sequence[Sequence[torch.Tensor]]) -> list[SizeNames]:
    """Returns a SizeNames for each trace, such that all name the inputs' sizes alike.

    A dimension that is constant in one trace is constant in all.
    """
    names = list(map(SizeNames, inputs_of_traces))
    lengths = (f"T{number}" if number > 1 else "T" for number in count(1))
    for tensors in zip(*inputs_of_traces, strict=True):
        for dimension, traced in enumerate(zip(*(t.shape for t in tensors), strict=True)):
            sizes = [(each, each.traced(size)) for each, size in zip(names, traced, strict=True)]
            known = [each.size(size) for each, size in sizes if each.is_known(size)]
            if dimension == 0:
                name = ROWS
            elif known:
                name = min(known, key=lambda size: len(size.free_symbols))
            else:
                name = sympy.Symbol(next(lengths), integer=True, positive=True)
            for each, size in sizes:
                each.learn(size, name)
    return names


def size_of_input(name: str, dimension: int) -> Size:
    """Returns the symbol by which a Program's conditions refer to a dimension of an input."""
    if dimension == 0:
        return ROWS
    return sympy.Symbol(f"{name}.shape[{dimension}]", integer=True, positive=True)


def in_example(size: Any) -> Any:
    """Returns the example's value of a traced size, or None if that depends on contents."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def expression_of(size: Any) -> Size:
    """Returns a traced size, which is an int or a SymInt, in the trace's own symbols."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def product(sizes: Iterable[Size]) -> Size:
    return sympy.Mul(*sizes)


def plain_quotient(size: Size, divisor: Size) -> Size | None:
    """Returns size / divisor if the divisor's factors cancel as they are written, and else None."""
    (number, rest), (divisors_number, divisors_rest) = _primitive(size), _primitive(divisor)
    result = rest / divisors_rest * (number / divisors_number)
    for term in sympy.Add.make_args(result):
        for factor in sympy.Mul.make_args(term):
            if (factor.is_number and not factor.is_Integer) or (factor.is_Pow and factor.exp < 0):
                return None
    return result


def _primitive(size: Size) -> tuple[Size, Size]:
    """Splits off the numeric factor, since SymPy writes 2*(T + 1) as 2*T + 2."""
    numbers, others = zip(*(each.primitive() for each in sympy.Mul.make_args(size)), strict=True)
    return product(numbers), product(others)


@functools.lru_cache(4096)
def quotient(size: Size, divisor: Size) -> Size | None:
    """Returns size / divisor, or None unless it is exact for all values of the symbols."""
    if divisor == 0:
        return None
    result = size / divisor
    if sympy.denom(result) != 1 or result.has(sympy.Add):
        result = sympy.cancel(result)
    return result if sympy.denom(sympy.together(result)) == 1 else None


def per_row(size: Size) -> Size | None:
    """Returns size / B if that is exact and independent of B, and otherwise None."""
    entries = quotient(size, ROWS) if size.has(ROWS) else None
    return None if entries is None or entries.has(ROWS) else entries


def as_multiple(size: Size) -> Size:
    """Rewrites a size that is rounded to a multiple, as T + (8 - T%8)%8 is, as 8*((T + 7)/8).

    In that form the size visibly divides into chunks, and the sizes that follow from it stay short.
    """
    for term in sympy.Add.make_args(size):
        sign, remainder = term.as_coeff_Mul()
        if abs(sign) != 1 or not isinstance(remainder, Mod | PythonMod):
            continue
        unit, rest = remainder.args[1], size - term
        if unit.is_Integer and unit > 0 and _is_multiple(size, unit):
            return unit * FloorDiv(rest + unit - 1 if sign > 0 else rest, unit)
    return size


def _is_multiple(size: Size, unit: Size) -> bool:
    def congruent(size: Size) -> Size:
        if isinstance(size, Mod | PythonMod) and size.args[1] == unit:
            return congruent(size.args[0])
        return size.func(*map(congruent, size.args)) if size.is_Add or size.is_Mul else size

    return all(factor % unit == 0 for factor in congruent(size).as_coefficients_dict().values())


def as_operation(size: Size) -> tuple[str, Size, Size]:
    """Splits a size into its outermost operation and two operands, for gradmesh.arithmetic."""
    if size.is_Add:
        *others, last = sorted(size.as_ordered_terms(), key=_is_negated)
        rest = sympy.Add(*others)
        return ("sub", rest, -last) if _is_negated(last) else ("add", rest, last)
    if _is_negated(size):
        return "sub", sympy.Integer(0), -size
    if size.is_Mul:
        *others, last = size.as_ordered_factors()
        return "mul", product(others), last
    if size.is_Pow and size.exp.is_Integer and size.exp > 1:
        return "mul", size.base ** (size.exp - 1), size.base
    if name := _FUNCTIONS.get(type(size).__name__):
        *others, last = size.args
        return name, others[0] if len(others) == 1 else size.func(*others), last
    if name := _FUNCTIONS_OF_ONE.get(type(size).__name__):
        return name, size.args[0], sympy.Integer(0)
    if isinstance(size, ToFloat):
        return "mul", size.args[0], sympy.Float(1)
    if isinstance(size, sympy.Abs):
        return "max", size.args[0], -size.args[0]
    raise ExportError(f"the number {size}, which gradmesh cannot compute from the inputs' sizes")


@functools.lru_cache(4096, typed=True)
def spell(size: Size) -> str:
    """Formats a size in the grammar of Dimension.symbol."""
    if size.is_Symbol or (size.is_Integer and size >= 0):
        return str(size)
    if size.is_Float and size >= 0:
        return np.format_float_positional(float(size), trim="0")
    name, left, right = as_operation(size)
    if name in _FUNCTIONS_OF_ONE.values():
        return f"{name}({spell(left)})"
    if name not in _SIGNS:
        return f"{name}({spell(left)}, {spell(right)})"
    is_chain = name in ("add", "sub") or (name == "mul" and left.is_Mul)
    return (spell(left) if is_chain else _operand(left)) + _SIGNS[name] + _operand(right)


def _operand(size: Size) -> str:
    return spell(size) if size.is_Atom and not _is_negated(size) else f"({spell(size)})"


def _is_negated(size: Size) -> bool:
    return bool(size.as_coeff_Mul()[0] < 0)


def _equal_lengths(inputs: Sequence[torch.Tensor]) -> dict[Size, Size]:
    """Maps lengths to others that the guards make equal.

    Tracing does not conclude T == T2 from B*T == B*T2, which a loss over tokens needs.
    """
    rows: Any = inputs[0].shape[0]
    environment = rows.node.shape_env
    facts = [guard.expr for guard in environment.guards]
    facts += [
        check.expr for each in environment.deferred_runtime_asserts.values() for check in each
    ]
    equal: dict[Size, Size] = {}
    for fact in facts:
        if isinstance(fact, sympy.Eq):
            sides = [environment.replace(side).xreplace(equal) for side in fact.args]
            first, second = sympy.fraction(sympy.cancel(sides[0] / sides[1]))
            if first.is_Symbol and second.is_Symbol:
                equal = {key: size.xreplace({first: second}) for key, size in equal.items()}
                equal[first] = second
    return equal


def _truncated(real: Size) -> Size:
    """Simplifies trunc(size * factor) for a whole factor, which upsampling nearly always has."""
    factor, rest = real.as_coeff_Mul()
    if isinstance(rest, ToFloat) and float(factor).is_integer():
        return int(factor) * rest.args[0]
    return TruncToInt(real)
