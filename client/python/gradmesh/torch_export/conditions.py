"""Turns the shape guards from `assumptions` into a Program's conditions on its input sizes.

The engine refuses data that violates a condition, since the traced graph may be wrong for it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from gradmesh.errors import ExportError
from gradmesh.torch_export.comparison.arithmetic import SizeTable
from gradmesh.torch_export.conversion.graph import Value
from gradmesh.torch_export.sizes import ROWS, Size, quotient, size_of_input, spell
from gradmesh.torch_export.tracing.assumptions import Assumption, Cause
from gradmesh.torch_export.tracing.trace import Trace
from gradmesh.torch_export.tracing.trace_checks import ANY_NUMBER_OF_ROWS
from gradmesh.v1.program_pb2 import Condition

# The engine accepts no longer expression.
_LONGEST_EXPRESSION = 2000
# No tensor that a rank can hold has a longer dimension.
_LARGEST_SIZE = 2**40
# This size is beyond any window or table of positions.
LARGE = 2**24 + 43

# A Sizes gives a value to the batch size, ROWS, and to each dynamic length.
type Sizes = Mapping[Size, int]


@dataclass(frozen=True)
class InputSizes:
    """The dynamic dimensions of the inputs: which are equal, and what they must satisfy."""

    # Each input's shape starts with ROWS. Each further dimension is a number, or the symbol of the
    # first dimension that has the same size.
    shapes: dict[str, tuple[Size, ...]]
    example: Sizes
    conditions: list[Assumption]
    # These guards of PyTorch's functions become conditions only if `refinement` finds them needed.
    doubts: Sequence[Assumption] = ()
    # The Program was found to match the module at these sizes.
    compared: Sequence[Sizes] = ()
    # A comparison may miss these lines, since only some contents of the inputs lead to them.
    lines_behind_forks: Collection[str] = ()

    @property
    def lengths(self) -> list[Size]:
        return [size for size in self.example if size != ROWS]

    def table(self, sizes: Mapping[Size, Any]) -> SizeTable:
        """Returns a table in which every input's dimensions have their values under `sizes`."""
        return SizeTable(
            {
                size_of_input(name, dimension): sizes[size] if size.is_Symbol else int(size)
                for name, shape in self.shapes.items()
                for dimension, size in enumerate(shape)
            }
        )

    def allow(self, sizes: Sizes) -> bool:
        """Returns whether `sizes` are positive and satisfy every condition."""
        table = self.table(sizes)
        return min(sizes.values()) >= 1 and all(table.holds(c.fact) for c in self.conditions)

    def canonical(self, fact: sympy.Basic) -> sympy.Basic:
        """Rewrites `fact` so that equal dimensions use the same symbol."""
        return fact.xreplace(
            {
                size_of_input(name, dimension): size
                for name, shape in self.shapes.items()
                for dimension, size in enumerate(shape)
            }
        )

    def is_general(self, fact: sympy.Basic) -> bool:
        """Returns whether `fact` holds for most large sizes, as T > 8 and T%4 != 0 do."""
        share = min(self._shares_of_large_sizes(fact))
        return share > 0.5 or (share == 0.5 and isinstance(fact, sympy.Ne))

    def is_special(self, fact: sympy.Basic) -> bool:
        """Returns whether `fact` fails for most large sizes, as T <= 8 and T%4 == 0 do."""
        return not self.is_general(fact) and max(self._shares_of_large_sizes(fact)) <= 0.5

    def _shares_of_large_sizes(self, fact: sympy.Basic) -> Iterator[float]:
        """Yields how often `fact` holds, for each of two orders of the sizes."""
        for symbols in (list(self.example), list(self.example)[::-1]):
            large = {size: (n + 1) * LARGE + np.arange(120) for n, size in enumerate(symbols)}
            yield float(self.table(large).holds(fact).mean())

    def require_any_rows(self) -> None:
        """Raises ExportError if a condition excludes a number of rows that a rank may get."""
        table = self.table({**self.example, ROWS: np.append(np.arange(1, 18), LARGE)})
        for condition in self.conditions:
            if condition.fact.has(ROWS) and not table.holds(condition.fact).all():
                raise _needs_rows(condition)

    def messages(self) -> list[Condition]:
        return [Condition(expression=_spell(c.fact), place=c.place) for c in self.conditions]


def find_input_sizes(
    features: Sequence[Value], example: Mapping[str, Sequence[int]], traces: Sequence[Trace]
) -> InputSizes:
    """Collects the conditions of all traces. `example` has the input shapes that were traced."""
    first: dict[Size, Size] = {}
    shapes: dict[str, tuple[Size, ...]] = {}
    numbers: dict[Size, int] = {}
    # Labels come last, so that shared sizes are named after other inputs. Inference has no labels,
    # but must still check the conditions.
    for feature in sorted(features, key=lambda each: "label" in each.feature):
        name = feature.feature
        shapes[name] = tuple(
            size if size.is_Integer else first.setdefault(size, size_of_input(name, dimension))
            for dimension, size in enumerate(feature.shape)
        )
        numbers |= {s: n for s, n in zip(shapes[name], example[name], strict=True) if s.is_Symbol}
    sizes = InputSizes(shapes, numbers, [])
    conditions: dict[str, Assumption] = {}
    doubts: dict[sympy.Basic, Assumption] = {}
    assumptions = dict.fromkeys(each for trace in traces for each in _in_sizes_of_inputs(trace))
    for assumption in sorted(assumptions, key=lambda each: each.cause):
        if _is_doubtful(assumption):
            doubts.setdefault(assumption.fact, assumption)
        elif (condition := as_condition(assumption, sizes)) is not None:
            conditions.setdefault(_spell(condition.fact), condition)
    for condition in conditions.values():
        if condition.fact.has(ROWS) and not sizes.is_general(condition.fact):
            raise _needs_rows(condition)
    return replace(sizes, conditions=list(conditions.values()), doubts=list(doubts.values()))


def _needs_rows(condition: Assumption) -> ExportError:
    return ExportError(f"{ANY_NUMBER_OF_ROWS}, B, but needs {condition.fact} at {condition.place}")


def _always_holds(fact: sympy.Basic) -> bool:
    """Returns whether `fact` provably holds for all positive sizes."""
    if isinstance(fact, sympy.core.relational.Relational):
        fact = fact.func(sympy.expand(fact.lhs - fact.rhs), 0)
    if not fact.free_symbols:
        return bool(fact)
    ranges = dict.fromkeys(fact.free_symbols, ValueRanges(1, _LARGEST_SIZE))
    return bool(bound_sympy(fact, ranges).lower == sympy.true)


def _in_sizes_of_inputs(trace: Trace) -> Iterator[Assumption]:
    """Yields the trace's assumptions in terms of the inputs' dimensions.

    Assumptions about sizes that depend on contents are skipped, since no data can be tested.
    """
    names = dict(trace.input_sizes)
    environment = trace.inputs[0].shape[0].node.shape_env  # type: ignore[attr-defined]
    derived = []
    for symbol, name in trace.input_sizes.items():
        # Tracing rewrites a length as 2*s when the module splits it in two, or as s + 1.
        final = environment.replace(symbol)
        for new in final.free_symbols - names.keys():
            offset, factor = final.subs(new, 0), final.coeff(new)
            if offset.is_Integer and factor.is_Integer and factor > 0:
                names[new] = FloorDiv(name - offset, factor)
        if not final.is_Atom:
            derived.append(Assumption(sympy.Eq(symbol, final), "the module's shapes", Cause.SHAPE))
    for assumption in (*trace.assumptions, *derived):
        symbols = assumption.fact.free_symbols
        others = {s: environment.replace(s) for s in symbols - names.keys()}
        if all(each.free_symbols <= names.keys() for each in others.values()):
            renaming = names | {s: each.xreplace(names) for s, each in others.items()}
            yield replace(assumption, fact=_renamed(assumption.fact, renaming))


def _renamed(fact: sympy.Basic, names: Mapping[Size, Size]) -> sympy.Basic:
    """Replaces symbols without SymPy's slow attempt to decide the relation."""
    if isinstance(fact, sympy.core.relational.Relational):
        return fact.func(*(side.xreplace(names) for side in fact.args), evaluate=False)
    return fact.xreplace(names)


def _without_common_rows(fact: sympy.Basic) -> sympy.Basic:
    if isinstance(fact, sympy.core.relational.Relational) and fact.has(ROWS):
        sides = [quotient(side, ROWS) for side in fact.args]
        if None not in sides:
            return fact.func(*sides)
    return fact


def _is_doubtful(assumption: Assumption) -> bool:
    """A PyTorch function that relates the batch size to a length has usually compared strides."""
    if assumption.cause != Cause.SHAPE:
        return not assumption.is_own
    symbols = _without_common_rows(assumption.fact).free_symbols
    return ROWS in symbols and len(symbols) > 1


def as_condition(assumption: Assumption, sizes: InputSizes) -> Assumption | None:
    """Simplifies an assumption. Returns None if the engine need not check it."""
    stated = _without_common_rows(assumption.fact)
    fact = sizes.canonical(stated)
    if not fact.free_symbols:
        # The inputs' shapes already imply this fact, but a condition lets the error name the line.
        names_line = assumption.is_own and isinstance(stated, sympy.Eq) and stated.free_symbols
        is_useful = names_line and not stated.has(ROWS) and _can_spell(stated)
        return replace(assumption, fact=stated) if is_useful else None
    if not _can_spell(fact):
        # A Program cannot express this fact, so its sizes are fixed at the example's.
        pinned = sorted(fact.free_symbols, key=str)
        fact = sympy.And(*(sympy.Eq(size, sizes.example[size]) for size in pinned))
    return None if _always_holds(fact) else replace(assumption, fact=fact)


def _can_spell(fact: sympy.Basic) -> bool:
    try:
        return len(_spell(fact)) <= _LONGEST_EXPRESSION
    except ExportError:
        return False


def _spell(fact: sympy.Basic) -> str:
    """Formats `fact` in the grammar of Condition.expression."""
    if isinstance(fact, sympy.And | sympy.Or):
        parts = [f"({_spell(each)})" for each in fact.args]
        return (" and " if isinstance(fact, sympy.And) else " or ").join(parts)
    if isinstance(fact, sympy.Not) and (pushed := fact.to_nnf(simplify=False)) != fact:
        return _spell(pushed)
    if not isinstance(fact, sympy.core.relational.Relational):
        raise ExportError(f"{fact} is no comparison of sizes")
    fact = fact.canonical
    if fact.rhs.is_Integer and (offset := fact.lhs.as_coeff_Add()[0]).is_Integer and offset:
        fact = fact.func(fact.lhs - offset, fact.rhs - offset, evaluate=False).canonical
    return f"{spell(fact.lhs)} {fact.rel_op} {spell(fact.rhs)}"
