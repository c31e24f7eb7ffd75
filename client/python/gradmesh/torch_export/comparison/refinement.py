"""Decides which guards a Program needs, by comparing it with the module where they are violated.

Many guards only choose between equivalent paths. A few that PyTorch's functions made do matter, as
when a convolution needs an input as long as its kernel.
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, islice

import numpy as np
import sympy
from numpy.typing import NDArray
from torch.utils._sympy.functions import Mod, PythonMod

from gradmesh.errors import ExportError
from gradmesh.torch_export.conditions import LARGE, InputSizes, Sizes, as_condition
from gradmesh.torch_export.sizes import ROWS, Size
from gradmesh.torch_export.tracing.assumptions import Assumption, Cause

# Lengths are tried up to this or to twice the example's, and numbers of rows up to _MOST_ROWS.
_LONGEST = 520
_MOST_ROWS = 8
# This bounds the comparisons for one condition along one line.
_MOST_CASES = 8
_MOST_TRIES_FOR_DOUBTS = 12
# A doubt is tested only at lengths up to this or to the example's.
_LONGEST_FOR_DOUBTS = 32


class Outcome(enum.IntEnum):
    """The result of a comparison that found no difference, from the most to the least telling."""

    SAME = enum.auto()
    # Some results were not compared, since rounding alone can change them.
    UNSTABLE = enum.auto()
    # The module rejects such a batch, or the batch is too large to try.
    UNKNOWN = enum.auto()
    BOTH_FAIL = enum.auto()


# A string describes a difference.
type Verdict = Outcome | str
type Mask = NDArray[np.bool_]


class Grid:
    """The sizes that are worth trying. They lie on lines through `base`.

    Along a line, either one size varies or all lengths do together.
    """

    def __init__(self, input_sizes: InputSizes, base: Sizes) -> None:
        example = input_sizes.example
        lines = [[size] for size in base]
        lines[:0] = [input_sizes.lengths] if len(input_sizes.lengths) > 1 else []
        points = []
        for number, line in enumerate(lines):
            most = _MOST_ROWS if line == [ROWS] else max(_LONGEST, *(2 * example[s] for s in line))
            steps = np.append(np.arange(1 - min(base[s] for s in line), most), LARGE)
            steps = steps[(steps + base[line[0]] <= most) | (steps == LARGE)]
            sizes = [base[size] + steps * (size in line) for size in base]
            points.append(np.stack([np.full_like(steps, number), abs(steps), *sizes]))
        merged = np.concatenate(points, axis=1)
        # The points nearest to `base` come first.
        self.line, self.distance, *columns = merged[:, np.argsort(merged[1], kind="stable")]
        self.columns: dict[Size, NDArray[np.int64]] = dict(zip(base, columns, strict=True))
        self.table = input_sizes.table(self.columns)

    def allowed(self, conditions: list[Assumption]) -> Mask:
        allowed = np.ones(len(self.line), bool)
        for condition in conditions:
            allowed &= self.table.holds(condition.fact)
        return allowed

    def sizes(self, point: int | np.integer) -> Sizes:
        return {size: int(column[point]) for size, column in self.columns.items()}


def needed_conditions(
    input_sizes: InputSizes,
    base: Sizes,
    compare: Callable[[Sizes], Verdict],
    calls_as_at_base: Callable[[Sizes, bool], bool],
) -> list[Assumption]:
    """Returns the conditions that the engine must check.

    `compare` runs the Program and the module, which agree at `base`. `calls_as_at_base` says
    whether the module makes the same calls as there, apart from those that only move elements.
    Its second argument narrows that to the calls that act on few values, as `clamp` does.
    """
    refiner = _Refiner(input_sizes, base, compare, calls_as_at_base)
    refiner.drop_redundant_conditions()
    refiner.find_equal_lengths()
    refiner.test_doubts()
    refiner.test_lengths_of_one()
    return refiner.kept


def _is_fast_path(doubt: Assumption) -> bool:
    return doubt.cause == Cause.OTHER and isinstance(doubt.fact, sympy.Ne) and 1 in doubt.fact.args


class _Refiner:
    def __init__(
        self,
        input_sizes: InputSizes,
        base: Sizes,
        compare: Callable[[Sizes], Verdict],
        calls_as_at_base: Callable[[Sizes, bool], bool],
    ) -> None:
        self.kept: list[Assumption] = []
        self._sizes, self._base = input_sizes, base
        self._compare, self._calls_as_at_base = compare, calls_as_at_base
        self._grid = Grid(input_sizes, base)

    def drop_redundant_conditions(self) -> None:
        conditions = [each for each in self._sizes.conditions if not self._is_trivial(each)]
        self.kept = [each for each in conditions if not self._may_be_redundant(each)]
        for condition in [each for each in conditions if each not in self.kept]:
            cases = list(self._cases_against(condition))
            if not cases or not all(self._matches(condition, sizes) for sizes in cases):
                self.kept.append(condition)
        self.kept.sort(key=conditions.index)

    def find_equal_lengths(self) -> None:
        """Finds lengths that must be equal without a guard, as those of logits and their labels."""
        base, lengths = self._base, self._sizes.lengths
        pairs = [(a, b) for a, b in combinations(lengths, 2) if base[a] == base[b]]
        shapes = [set(shape) for shape in self._sizes.shapes.values()]
        pairs = [pair for pair in pairs if not any(each.issuperset(pair) for each in shapes)]
        tied = {size for pair in pairs for size in pair if self._fails_if_moved(size)}
        for pair in pairs:
            if tied.issuperset(pair) and Outcome.SAME in self._verdicts_if_moved(pair):
                self.kept.append(Assumption(sympy.Eq(*pair), "the module's shapes", Cause.SHAPE))

    def test_doubts(self) -> None:
        """Compares once where each doubt is violated, and keeps the doubts that prove to matter."""
        grid, violated = self._grid, self._violations_of_doubts()
        untried = grid.distance < LARGE
        for size in self._sizes.lengths:
            untried &= grid.columns[size] <= max(_LONGEST_FOR_DOUBTS, self._sizes.example[size])
        for attempt in range(_MOST_TRIES_FOR_DOUBTS):
            counts = sum(violated.values(), np.zeros(len(untried)))
            counts *= untried & grid.allowed(self.kept)
            if not counts.any():
                break
            # The first try violates the most doubts at once. If it fails, the nearest sizes follow.
            point = counts.argmax() if attempt == 0 else (counts > 0).argmax()
            suspects = {doubt: where for doubt, where in violated.items() if where[point]}
            verdict = self._compare(grid.sizes(point))
            if isinstance(verdict, Outcome) and verdict is not Outcome.BOTH_FAIL:
                violated = {d: where for d, where in violated.items() if d not in suspects}
            elif attempt > 0:
                untried[point] = False
                self._blame(suspects, verdict, grid.sizes(point))
        for doubt, where in violated.items():
            # A check that no comparison has reached is taken at its word.
            is_check = doubt.cause == Cause.CHECK and not doubt.fact.has(ROWS)
            if is_check and (where & grid.allowed(self.kept)).any():
                self._keep(doubt)

    def test_lengths_of_one(self) -> None:
        for size in self._sizes.lengths:
            sizes = {**self._base, size: 1}
            is_allowed = replace(self._sizes, conditions=self.kept).allow(sizes)
            if is_allowed and isinstance(self._compare(sizes), str):
                # The difference is not quoted, since it has values from the user's example and a
                # Program is published with its model.
                place = "what it computes at a length of 1"
                self.kept.append(Assumption(sympy.Gt(size, 1), place, Cause.BRANCH))

    def _fails_if_moved(self, size: Size) -> bool:
        verdicts = self._verdicts_if_moved([size])
        return next(verdicts, None) is Outcome.BOTH_FAIL and Outcome.SAME not in verdicts

    def _verdicts_if_moved(self, lengths: Sequence[Size]) -> Iterator[Verdict]:
        """Compares at the nearest allowed shorter and longer values of `lengths`."""
        allow = replace(self._sizes, conditions=self.kept).allow
        for direction in (-1, 1):
            values = (self._base[lengths[0]] + direction * step for step in range(1, 65))
            moved = ({**self._base, **dict.fromkeys(lengths, n)} for n in values if n > 1)
            yield from map(self._compare, islice(filter(allow, moved), 1))

    def _is_trivial(self, condition: Assumption) -> bool:
        """Recognizes a bound of PyTorch's that always holds, such as T >= min(8, T)."""
        fact = condition.fact
        if condition.is_own or len(fact.free_symbols) != 1:
            return False
        return bool(self._grid.table.holds(fact).all()) and self._sizes.is_general(fact)

    def _may_be_redundant(self, condition: Assumption) -> bool:
        """A few comparisons can cover short or exceptional sizes, but not all longer ones."""
        # Pooling tests whether its windows fit exactly, which seldom affects the result.
        is_periodic = not condition.is_own and condition.fact.has(Mod, PythonMod)
        return self._sizes.is_general(condition.fact) or bool(is_periodic)

    def _cases_against(self, condition: Assumption) -> Iterator[Sizes]:
        """Yields sizes that violate the condition by different amounts, and the smallest such."""
        grid, fact = self._grid, condition.fact
        violates = ~grid.table.holds(fact) & grid.allowed(self.kept) & (grid.distance < LARGE)
        is_relation = isinstance(fact, sympy.core.relational.Relational)
        amounts = grid.table.excess(fact) if is_relation else grid.distance
        lines = np.unique(grid.line[violates])
        # The line of all lengths stands for those of each, if only one length matters.
        for line in lines[:1] if len(fact.free_symbols) == 1 else lines:
            points = np.flatnonzero(violates & (grid.line == line))
            firsts = np.sort(np.unique(amounts[points], return_index=True)[1])
            yield from map(grid.sizes, points[firsts[: _MOST_CASES - 1]])
            if len(firsts) >= _MOST_CASES or (condition.is_own and not fact.has(sympy.Ne)):
                yield min(map(grid.sizes, points), key=lambda sizes: sum(sizes.values()))

    def _matches(self, condition: Assumption, sizes: Sizes) -> bool:
        verdict, fact = self._compare(sizes), condition.fact
        if fact.free_symbols == {ROWS} and not isinstance(verdict, str):
            # A module may reject a batch of one row, although a rank's share of a batch can be one.
            return True
        is_shortcut = min(sizes.values()) == 1 or (1 in fact.args and not fact.has(Mod, PythonMod))
        if verdict is not Outcome.SAME or not condition.is_own:
            return verdict is Outcome.SAME
        if condition.place in self._sizes.lines_behind_forks and not is_shortcut:
            return False
        # The two sides of the module's own branch may differ on values that no probe has.
        return self._calls_as_at_base(sizes, is_shortcut)

    def _violations_of_doubts(self) -> dict[Assumption, Mask]:
        violated = {}
        for doubt in self._sizes.doubts:
            with suppress(ExportError):
                holds = self._grid.table.holds(doubt.fact)
                # A doubt that the base violates is harmless, since the results agree there.
                if holds[0] and not holds.all():
                    violated[doubt] = ~holds
        return violated

    def _blame(self, suspects: Mapping[Assumption, Mask], verdict: Verdict, sizes: Sizes) -> None:
        """Keeps one of the doubts that `sizes` violate, preferably a bound and a short one."""
        if verdict is Outcome.BOTH_FAIL:
            # A rank's share of a batch may have fewer rows than the module takes.
            suspects = {each: where for each, where in suspects.items() if not each.fact.has(ROWS)}
            # A fast path for a size of 1 explains no failure. A mask of another length may.
            suspects = {each: where for each, where in suspects.items() if not _is_fast_path(each)}
        elif 1 in sizes.values():
            # Sizes of 1 have tests of their own.
            return
        if suspects:
            self._keep(min(suspects, key=lambda each: (-suspects[each].sum(), len(str(each.fact)))))

    def _keep(self, doubt: Assumption) -> None:
        if (condition := as_condition(doubt, self._sizes)) is not None:
            self.kept.append(condition)
