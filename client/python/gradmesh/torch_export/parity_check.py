"""Checks a Program against the eager module, and refuses the export if their results differ.

Tracing can miss behaviour without an error, so `assemble` runs this check on every export. Both
sides run on the same probe weights, in both modes, and at several batch sizes and lengths.
"""

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import sympy
from torch import Tensor, nn
from torch.utils._sympy.functions import Mod, PythonMod

from gradmesh.errors import ExportError
from gradmesh.torch_export import probes
from gradmesh.torch_export.assumptions import Assumption
from gradmesh.torch_export.conditions import InputSizes, Sizes, holds_from
from gradmesh.torch_export.differences import find_difference
from gradmesh.torch_export.eager import EagerModule, eager_module
from gradmesh.torch_export.evaluator import Results, TooLargeError, evaluate
from gradmesh.torch_export.hugging_face import is_stock_model
from gradmesh.torch_export.padding import (
    Effect,
    PaddingMeter,
    likely_masks,
    mark_training_on_padding,
    padded_lengths,
)
from gradmesh.torch_export.python_state import Snapshot
from gradmesh.torch_export.sizes import ROWS, Size
from gradmesh.torch_export.trace_checks import ANY_NUMBER_OF_ROWS
from gradmesh.torch_export.variables import Variable
from gradmesh.v1.program_pb2 import Program

_MODES = {True: "in training", False: "in evaluation"}
_MOST_ROWS = 4
# A condition is dropped only after every way to violate it has been tried. This bounds the tries.
_MOST_CASES = 8


class _Outcome(enum.Enum):
    SAME = enum.auto()
    # The module rejects such a batch, or the batch is too large to try.
    UNKNOWN = enum.auto()


# A string describes a difference.
type _Verdict = _Outcome | str


def check_against_module(
    program: Program,
    module: nn.Module,
    variables: Sequence[Variable],
    example: Mapping[str, Tensor],
    input_sizes: InputSizes,
    changed_in_trace: Sequence[str],
) -> None:
    """Raises ExportError if the Program differs from the module, and warns of what was not run.

    Also adds to `program` what the runs establish: its shape conditions, and whether it ignores
    padding. `changed_in_trace` names the Python state that tracing saw the module change.
    """
    device = "cpu" if probes.count_weights(program) <= probes.MOST_WEIGHTS else "meta"
    values = probes.probe_values(module, variables, device)
    with eager_module(module, variables, values, device) as eager, warnings.catch_warnings():
        # The module's own warnings would be about batches that the user has never seen.
        warnings.simplefilter("ignore")
        check = _ParityCheck(program, values, module, eager, input_sizes)
        check.run(example, device)
    if changed_in_trace and not check.has_compared_values:
        raise _stateful(changed_in_trace)
    for condition in check.conditions:
        if condition.is_own and not input_sizes.holds(condition, {**input_sizes.example, ROWS: 1}):
            raise ExportError(
                f"{ANY_NUMBER_OF_ROWS}, B, but needs {condition.fact} at {condition.place}"
            )
    program.conditions.extend(replace(input_sizes, conditions=check.conditions).messages())
    if check.padding is not None:
        program.graph.ignores_padding = check.padding.is_ignored
        for value in program.graph.values:
            value.needs_zero_padding = value.feature in check.padding.needing_zeros
    elif padded_lengths(input_sizes) and not is_stock_model(module):
        # By default the engine trusts an attention mask, but custom code may ignore it, as x[:, -1]
        # does.
        program.graph.ignores_padding = False
    check.notes += mark_training_on_padding(program, module, input_sizes, check.padding)
    if eager.drops_in_evaluation:
        check.notes.append("the module applies dropout in evaluation too, and gradmesh does not")
    for note in check.notes:
        warnings.warn(f"export_torch: {note}", stacklevel=4)


def _stateful(paths: Sequence[str]) -> ExportError:
    return ExportError(
        f"the module changes Python's state when it runs ({', '.join(paths[:3])}), and the "
        "exported graph would keep that state as it was traced; hold a counter or a memory in a "
        "buffer, and return what is logged as an output"
    )


class _ParityCheck:
    """Runs the comparisons. `run` leaves its findings in the public attributes."""

    def __init__(
        self,
        program: Program,
        values: Mapping[str, Tensor],
        module: nn.Module,
        eager: EagerModule,
        input_sizes: InputSizes,
    ) -> None:
        self.conditions = list(input_sizes.conditions)
        self.padding: Effect | None = None
        self.has_compared_values = False
        self.notes: list[str] = []
        self._program, self._values = program, values
        self._module, self._eager = module, eager
        self._sizes = input_sizes
        self._example: Mapping[str, Tensor] = {}
        self._verdicts: dict[frozenset[tuple[Size, int]], _Verdict] = {}
        self._failure = ""
        self._at_start = Snapshot(module, copies_tensors=False)

    def run(self, example: Mapping[str, Tensor], device: str) -> None:
        base = self._find_batch(example, device)
        too_large = f"it has over {probes.MOST_WEIGHTS:,} weights outside its embedding tables"
        if base is None:
            cause = too_large if device == "meta" else f"it fails eagerly with {self._failure}"
            self.notes.append(
                "the exported graph was not compared with the module, and the effect of padding "
                f"was not measured, since {cause}"
            )
            return
        self._check_state(base)
        self._check_other_sizes(base)
        if device == "meta":
            self.notes.append(
                "the exported graph was compared with the module in its shapes but not in its "
                f"values, and the effect of padding was not measured, since {too_large}"
            )
            return
        self.has_compared_values = self._compare(base) is _Outcome.SAME
        self._refine_conditions(base)
        input_sizes = replace(self._sizes, conditions=self.conditions)
        masks = likely_masks(example)
        meter = PaddingMeter(self._program, self._values, input_sizes, self._example, masks)
        self.padding = meter.measure(base)

    def _find_batch(self, example: Mapping[str, Tensor], device: str) -> Sizes | None:
        """Finds input values that the module accepts, and returns small sizes at which it does."""
        for self._example in probes.candidate_examples(example, device):
            for sizes in probes.shortened(self._sizes):
                self._verdicts.clear()
                if self._require_same(sizes):
                    return sizes
        return None

    def _check_state(self, sizes: Sizes) -> None:
        """Refuses a module whose Python state changes on a repeated call. A cache does not."""
        batch = probes.resized(self._example, self._sizes, sizes)
        for training in (True, False):
            snapshots = []
            for _ in range(2):
                if self._run_eagerly(batch, training) is not None:
                    snapshots.append(Snapshot(self._module))
            if not snapshots:
                self.notes.append(
                    f"the exported graph was not compared with the module {_MODES[training]}, "
                    f"where that fails eagerly with {self._failure}"
                )
            elif changes := snapshots[0].changes(snapshots[-1]):
                raise _stateful(changes)

    def _check_other_sizes(self, base: Sizes) -> None:
        example = self._sizes.example
        if not self._require_same({**example, ROWS: min(example[ROWS], _MOST_ROWS)}):
            self.notes.append(
                "the exported graph was compared with the module only on rows shorter than the "
                f"example's, which gave {self._failure}"
            )
        for rows, direction in ((3, 1), (5, -1)):
            start = {**base, ROWS: rows}
            other = probes.first_allowed(self._sizes, probes.moved(self._sizes, start, direction))
            if other is None or not self._require_same(other):
                self._require_same(start)

    def _refine_conditions(self, base: Sizes) -> None:
        """Drops the conditions that do not affect results, and adds any that sizes of 1 need."""
        self.conditions = [each for each in self.conditions if not self._is_redundant(each, base)]
        for size in base:
            sizes = {**base, size: 1}
            if replace(self._sizes, conditions=self.conditions).allow(sizes):
                if size == ROWS:
                    self._require_same(sizes)
                elif isinstance(self._compare(sizes), str):
                    # The difference is not quoted, since it has values from the user's example and
                    # a Program is published with its model.
                    place = "what it computes at a length of 1"
                    self.conditions.append(Assumption(sympy.Gt(size, 1), place, is_own=True))

    def _is_redundant(self, condition: Assumption, base: Sizes) -> bool:
        """Returns whether the Program matches the module even where the condition is violated."""
        cases = _cases_of(condition, self._sizes.canonical(condition.fact), base)
        failing = [sizes for sizes in cases if not self._sizes.holds(condition, sizes)]
        # A module may reject a batch of one row, although a rank's share of a batch can be one.
        is_about_rows = condition.fact.free_symbols == {ROWS}
        passing = (_Outcome.SAME, _Outcome.UNKNOWN) if is_about_rows else (_Outcome.SAME,)
        return bool(cases) and all(self._compare(sizes) in passing for sizes in failing)

    def _require_same(self, sizes: Sizes) -> bool:
        """Raises ExportError on a difference. Returns whether the comparison could run."""
        verdict = self._compare(sizes)
        if not isinstance(verdict, str):
            return verdict is _Outcome.SAME
        batch = probes.resized(self._example, self._sizes, sizes)
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in batch.items())
        later = Snapshot(self._module, copies_tensors=False)
        changes = [
            path
            for path in self._at_start.changes(later)
            if not path.endswith(".training") and "_hooks" not in path
        ]
        cause = (
            f"It changes Python's state when it runs ({', '.join(changes[:3])})"
            if changes
            else "It may act differently when it is traced, or depend on something outside itself"
        )
        raise ExportError(
            f"the exported graph differs from the module for {shapes}: {verdict}. {cause}"
        )

    def _compare(self, sizes: Sizes) -> _Verdict:
        key = frozenset(sizes.items())
        if key not in self._verdicts:
            batch = probes.resized(self._example, self._sizes, sizes)
            verdicts = [self._compare_in_mode(batch, training) for training in (True, False)]
            known = _Outcome.SAME if _Outcome.SAME in verdicts else _Outcome.UNKNOWN
            self._verdicts[key] = next((each for each in verdicts if isinstance(each, str)), known)
        return self._verdicts[key]

    def _compare_in_mode(self, batch: Mapping[str, Tensor], training: bool) -> _Verdict:
        mode = _MODES[training]
        got: Results | Exception
        try:
            got = evaluate(self._program, self._values, batch, training)
        except TooLargeError:
            self._failure = "too many activations to compute during an export"
            return _Outcome.UNKNOWN
        except Exception as error:
            got = error
        if (want := self._run_eagerly(batch, training)) is None:
            return _Outcome.UNKNOWN
        if isinstance(got, Exception):
            return f"{mode}, only the exported graph fails, with {_first_line(got)}"
        difference = find_difference(got, want)
        return _Outcome.SAME if difference is None else f"{mode}, {difference}"

    def _run_eagerly(self, batch: Mapping[str, Tensor], training: bool) -> Results | None:
        try:
            return self._eager(batch, training)
        except Exception as error:
            self._failure = _first_line(error)
            return None


def _cases_of(condition: Assumption, fact: sympy.Basic, base: Sizes) -> list[Sizes]:
    """Returns sizes that cover every way to violate the condition, or none if there are many."""
    symbols = sorted(fact.free_symbols, key=str)
    if not symbols:
        return []
    remainder = fact.lhs if isinstance(fact, sympy.Eq) else None
    if isinstance(remainder, Mod | PythonMod) and not condition.is_own and len(symbols) == 1:
        # Pooling tests whether its windows fit exactly, which seldom affects the result.
        (size,) = symbols
        cases = [{**base, size: base[size] + step} for step in range(1, _MOST_CASES)]
        seen = {remainder.subs(size, each[size]) for each in (base, *cases)}
        return list(cases) if len(seen) == remainder.args[1] else []
    # The module's own branches get few cases, unless they test for a size of 1. They may differ
    # only on values that no probe has.
    is_shortcut = not condition.is_own or sympy.S.One in fact.args
    most = _MOST_CASES if is_shortcut and len(symbols) == 1 else 2
    least = next((n for n in range(2, most + 1) if holds_from(fact, n)), None)
    if least is None:
        return []
    short: list[Sizes] = [{**base, size: n} for size in symbols for n in range(1, least)]
    return [*short, {**base, **dict.fromkeys(symbols, 1)}]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
