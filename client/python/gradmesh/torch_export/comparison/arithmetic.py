"""Evaluates sizes and guards for given numbers, as the engine's gradmesh.arithmetic does."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray

from gradmesh.torch_export.sizes import Size, as_operation

type Numbers = NDArray[np.float64]

_OF_ONE: dict[str, Callable[[Any], Any]] = {"round": round}
_OF_ONE |= {name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "log", "log2")}
_OF_TWO: dict[str, Callable[[Any, Any], Any]] = {"min": min, "max": max}
_ON_ARRAYS: dict[str, Callable[..., Any]] = {"min": np.minimum, "max": np.maximum}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def compute(name: str, a: float, b: float) -> float:
    """Runs one gradmesh.arithmetic node. A function of one operand ignores `b`."""
    if name in _OF_ONE:
        result: float = _OF_ONE[name](a)
    else:
        result = (_OF_TWO.get(name) or getattr(operator, name))(a, b)
    return result


class SizeTable:
    """Evaluates expressions for many combinations of sizes at once.

    Both methods raise ExportError for an expression that a Program cannot hold.
    """

    def __init__(self, columns: Mapping[Size, Any]) -> None:
        """Each column is a number or an array, and all of them broadcast together."""
        arrays = np.broadcast_arrays(*(np.asarray(each, float) for each in columns.values()))
        self._shape = arrays[0].shape
        self._known: dict[Size, Any] = dict(zip(columns, arrays, strict=True))

    def holds(self, fact: sympy.Basic) -> NDArray[np.bool_]:
        """Returns where `fact` is true. It is false wherever it divides by zero."""
        if isinstance(fact, sympy.And | sympy.Or):
            join = np.logical_and if isinstance(fact, sympy.And) else np.logical_or
            return reduce(join, map(self.holds, fact.args))
        if isinstance(fact, sympy.Not):
            return ~self.holds(fact.args[0])
        if fact in (sympy.true, sympy.false):
            return np.full(self._shape, bool(fact))
        if not isinstance(fact, sympy.core.relational.Relational):
            return self.values(fact) != 0  # type: ignore[no-any-return]
        excess = self.excess(fact)
        is_true: NDArray[np.bool_] = getattr(operator, _RELATIONS[fact.rel_op])(excess, 0)
        return is_true & np.isfinite(excess)

    def excess(self, relation: sympy.Basic) -> Numbers:
        """Returns a relation's left side minus its right side."""
        with np.errstate(all="ignore"):
            return self.values(relation.lhs) - self.values(relation.rhs)

    def values(self, size: Size) -> Numbers:
        if size not in self._known:
            with np.errstate(all="ignore"):
                self._known[size] = self._computed(size)
        values: Numbers = self._known[size]
        return values

    def _computed(self, size: Size) -> Any:
        if size.is_Number:
            return np.full(self._shape, float(size))
        if size.is_Add or size.is_Mul:
            return reduce(np.add if size.is_Add else np.multiply, map(self.values, size.args))
        name, left, right = as_operation(size)
        if name in _OF_ONE:
            return getattr(np, name)(self.values(left))
        function = _ON_ARRAYS.get(name) or getattr(operator, name)
        return function(self.values(left), self.values(right))
