"""Turns the shape guards from `assumptions` into a Program's conditions on its input sizes.

The engine refuses data that violates a condition, since the traced graph may be wrong for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from gradmesh.errors import ExportError
from gradmesh.torch_export.assumptions import Assumption
from gradmesh.torch_export.graph import Value
from gradmesh.torch_export.sizes import ROWS, Size, quotient, size_of_input, spell
from gradmesh.torch_export.trace import Trace
from gradmesh.torch_export.trace_checks import ANY_NUMBER_OF_ROWS
from gradmesh.v1.program_pb2 import Condition

# The engine accepts no longer expression.
_LONGEST_EXPRESSION = 2000
# No tensor that a rank can hold has a longer dimension.
_LARGEST_SIZE = 2**40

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

    @property
    def lengths(self) -> list[Size]:
        return [size for size in self.example if size != ROWS]

    def holds(self, condition: Assumption, sizes: Sizes) -> bool:
        numbers = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        try:
            return bool(self.canonical(condition.fact).xreplace(numbers))
        except (ZeroDivisionError, AssertionError):
            # PyTorch's Mod asserts that its operands are not negative.
            return False

    def allow(self, sizes: Sizes) -> bool:
        """Returns whether `sizes` are positive and satisfy every condition."""
        return min(sizes.values()) >= 1 and all(self.holds(c, sizes) for c in self.conditions)

    def canonical(self, fact: sympy.Basic) -> sympy.Basic:
        """Rewrites `fact` so that equal dimensions use the same symbol."""
        return fact.xreplace(
            {
                size_of_input(name, dimension): size
                for name, shape in self.shapes.items()
                for dimension, size in enumerate(shape)
            }
        )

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
    conditions: dict[sympy.Basic, Assumption] = {}
    assumptions = [each for trace in traces for each in _in_sizes_of_inputs(trace)]
    for assumption in sorted(assumptions, key=lambda each: not each.is_own):
        if (fact := _as_condition(assumption, sizes)) is not None:
            conditions.setdefault(fact, replace(assumption, fact=fact))
    return replace(sizes, conditions=list(conditions.values()))


def holds_from(fact: sympy.Basic, least: int) -> bool:
    """Returns whether `fact` provably holds whenever all its sizes are at least `least`."""
    if isinstance(fact, sympy.core.relational.Relational):
        fact = fact.func(sympy.expand(fact.lhs - fact.rhs), 0)
    if not fact.free_symbols:
        return bool(fact)
    ranges = dict.fromkeys(fact.free_symbols, ValueRanges(least, _LARGEST_SIZE))
    return bool(bound_sympy(fact, ranges).lower == sympy.true)


def _in_sizes_of_inputs(trace: Trace) -> Iterator[Assumption]:
    """Yields the trace's assumptions in terms of the inputs' dimensions.

    Data-dependent assumptions are skipped, since writing the Program refuses such sizes.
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
            derived.append(Assumption(sympy.Eq(symbol, final), "the module's shapes", False))
    for assumption in (*trace.assumptions, *derived):
        fact = assumption.fact
        fact = fact.xreplace({s: environment.replace(s) for s in fact.free_symbols - names.keys()})
        if fact.free_symbols <= names.keys():
            yield replace(assumption, fact=_without_common_rows(fact.xreplace(names)))


def _without_common_rows(fact: sympy.Basic) -> sympy.Basic:
    if isinstance(fact, sympy.core.relational.Relational) and fact.has(ROWS):
        sides = [quotient(side, ROWS) for side in fact.args]
        if None not in sides:
            return fact.func(*sides)
    return fact


def _as_condition(assumption: Assumption, sizes: InputSizes) -> sympy.Basic | None:
    """Returns None for an assumption that the engine need not check."""
    fact = sizes.canonical(assumption.fact)
    if not fact.free_symbols:
        # The inputs' shapes already imply this fact, but a condition lets the error name the line.
        names_line = assumption.is_own and isinstance(assumption.fact, sympy.Eq)
        is_useful = names_line and not assumption.fact.has(ROWS) and _can_spell(assumption.fact)
        return assumption.fact if is_useful else None
    if fact.has(ROWS) and not assumption.is_own and fact.free_symbols != {ROWS}:
        return None
    if not _can_spell(fact):
        if not assumption.is_own:
            return None
        # A Program cannot express this fact, such as a comparison of floats, so its sizes are
        # pinned to the example's.
        pinned = sorted(fact.free_symbols, key=str)
        fact = sympy.And(*(sympy.Eq(size, sizes.example[size]) for size in pinned))
    if holds_from(fact, 1):
        return None
    if fact.has(ROWS) and not _holds_for_some_rows(replace(assumption, fact=fact), sizes):
        raise ExportError(f"{ANY_NUMBER_OF_ROWS}, B, but needs {fact} at {assumption.place}")
    return fact


def _holds_for_some_rows(condition: Assumption, sizes: InputSizes) -> bool:
    """Returns whether a sample of batch sizes from 2 up passes. The engine checks the rest."""
    counts = (*range(2, 18), 1 << 20)
    return all(sizes.holds(condition, {**sizes.example, ROWS: rows}) for rows in counts)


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
    return f"{spell(fact.lhs)} {fact.rel_op} {spell(fact.rhs)}"
