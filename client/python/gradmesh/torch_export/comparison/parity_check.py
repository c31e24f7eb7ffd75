"""Checks a Program against the eager module, and refuses the export if their results differ.

Tracing can miss behaviour without an error, so `assemble` runs this check on every export. Both
sides run on the same probe weights, in both modes, and at several batch sizes and lengths.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn

from gradmesh.errors import ExportError
from gradmesh.torch_export.comparison import probes
from gradmesh.torch_export.comparison.call_counter import CallCounter
from gradmesh.torch_export.comparison.differences import find_difference
from gradmesh.torch_export.comparison.eager import EagerModule, eager_module
from gradmesh.torch_export.comparison.evaluator import Results, TooLargeError, evaluate
from gradmesh.torch_export.comparison.padding import (
    Effect,
    PaddingMeter,
    likely_masks,
    mark_training_on_padding,
    padded_lengths,
)
from gradmesh.torch_export.comparison.position_tables import table_limits
from gradmesh.torch_export.comparison.refinement import Outcome, Verdict, needed_conditions
from gradmesh.torch_export.comparison.rounding import without_unstable_results
from gradmesh.torch_export.conditions import InputSizes, Sizes
from gradmesh.torch_export.hugging_face import is_stock_model
from gradmesh.torch_export.python_state import Snapshot
from gradmesh.torch_export.sizes import ROWS, Size
from gradmesh.torch_export.variables import Variable
from gradmesh.v1.program_pb2 import Program

_MODES = {True: "in training", False: "in evaluation"}
_MOST_ROWS = 4
# A batch is costly if its positions times the module's weights exceed this, as for a base-sized
# model on 1,000 tokens or two images of 224 pixels. Few such batches are compared.
_COSTLY = 1 << 36
# A token is one position, and so are about this many pixels or samples.
_NUMBERS_PER_POSITION = 64


def check_against_module(
    program: Program,
    module: nn.Module,
    variables: Sequence[Variable],
    example: Mapping[str, Tensor],
    input_sizes: InputSizes,
    changed_in_trace: Sequence[str],
) -> InputSizes:
    """Raises ExportError if the Program differs from the module, and warns of what was not run.

    Also adds to `program` what the runs establish: its shape conditions, and whether it ignores
    padding. Returns `input_sizes` with those conditions. `changed_in_trace` names the Python state
    that tracing saw the module change.
    """
    device = "cpu" if probes.count_weights(program) <= probes.MOST_WEIGHTS else "meta"
    values = probes.probe_values(module, variables, device)
    updated = {program.graph.values[each.variable].variable for each in program.graph.updates}
    with (
        eager_module(module, variables, values, updated, device) as eager,
        warnings.catch_warnings(),
    ):
        # The module's own warnings would be about batches that the user has never seen.
        warnings.simplefilter("ignore")
        check = _ParityCheck(program, values, module, eager, input_sizes)
        check.run(example, device)
    if changed_in_trace and not check.has_compared_values:
        raise _stateful(changed_in_trace)
    refined = replace(input_sizes, conditions=check.conditions, compared=check.compared)
    refined.require_any_rows()
    program.conditions.extend(refined.messages())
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
        warnings.warn(f"export_torch: {note}", stacklevel=1)
    return refined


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
        self._weights = probes.count_weights(program)
        self._examples: list[dict[str, Tensor]] = []
        self._example: Mapping[str, Tensor] = {}
        self._verdicts: dict[frozenset[tuple[Size, int]], Verdict] = {}
        self._has_base = False
        self._failure = ""
        self._at_start = Snapshot(module, copies_tensors=False)

    @property
    def compared(self) -> list[Sizes]:
        return [dict(key) for key, verdict in self._verdicts.items() if verdict is Outcome.SAME]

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
        self._has_base = True
        self._check_state(base)
        self._check_other_sizes(base)
        if device == "meta":
            if is_stock_model(self._module):
                # transformers tests for a single row only to spare itself a broadcast.
                self.conditions = [c for c in self.conditions if c.fact.free_symbols != {ROWS}]
            self.notes.append(
                "the exported graph was compared with the module in its shapes but not in its "
                f"values, and the effect of padding was not measured, since {too_large}"
            )
            return
        self.has_compared_values = bool(self.compared)
        if not self.has_compared_values:
            self.notes.append(
                "some results of the exported graph were not compared with the module's, since "
                "rounding alone can change them"
            )
        self._refine_conditions(base)
        self.conditions += table_limits(self._program, self._values, self._sizes, base)
        input_sizes = replace(self._sizes, conditions=self.conditions)
        masks = likely_masks(example)
        meter = PaddingMeter(self._program, self._values, input_sizes, self._example, masks)
        self.padding = meter.measure(base)

    def _find_batch(self, example: Mapping[str, Tensor], device: str) -> Sizes | None:
        """Finds input values that the module accepts, and returns small sizes at which it does."""
        self._examples = list(probes.candidate_examples(example, device))
        for candidate in self._examples:
            self._example = candidate
            for sizes in probes.shortened(self._sizes):
                self._verdicts.clear()
                if self._require_same(sizes):
                    return sizes
        return None

    def _check_state(self, sizes: Sizes) -> None:
        """Refuses a module whose Python state changes on a repeated call. A cache does not."""
        if self._is_costly(sizes) and self._compare({**sizes, ROWS: 1}) is Outcome.SAME:
            sizes = {**sizes, ROWS: 1}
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
        counts = [max(base[ROWS], min(example[ROWS], _MOST_ROWS))]
        if self._is_costly(example):
            counts = [1, base[ROWS]]
        allowed = filter(self._sizes.allow, ({**example, ROWS: rows} for rows in counts))
        if not any(map(self._require_same, allowed)):
            self.notes.append(
                "the exported graph was compared with the module only on rows shorter than the "
                f"example's, which gave {self._failure}"
            )
        # A costly module is also compared on one row, so it needs no other number of rows here.
        for more, direction in ((0, -1),) if self._is_costly(base) else ((1, 1), (3, -1)):
            start = {**base, ROWS: base[ROWS] + more}
            other = probes.first_allowed(self._sizes, probes.moved(self._sizes, start, direction))
            if (other is None or not self._require_same(other)) and self._sizes.allow(start):
                self._require_same(start)

    def _refine_conditions(self, base: Sizes) -> None:
        # At sizes that violate a condition, a module may change itself for good, as by shrinking
        # its window.
        state = Snapshot(self._module)

        def compare(sizes: Sizes) -> Verdict:
            if self._is_costly(sizes) and sizes != {**base, ROWS: 1}:
                return Outcome.UNKNOWN
            verdict = self._compare(sizes)
            state.restore()
            return verdict

        def calls_as_at_base(sizes: Sizes, only_subtle: bool) -> bool:
            first, second = (self._count_calls(each, only_subtle) for each in (base, sizes))
            state.restore()
            return first == second

        self.conditions = needed_conditions(self._sizes, base, compare, calls_as_at_base)
        if replace(self._sizes, conditions=self.conditions).allow(one_row := {**base, ROWS: 1}):
            self._require_same(one_row)

    def _count_calls(self, sizes: Sizes, only_subtle: bool) -> Mapping[object, int]:
        batch = probes.resized(self._example, self._sizes, sizes)
        counter = CallCounter(only_subtle)
        with counter:
            for training in (True, False):
                self._run_eagerly(batch, training)
        return counter.calls

    def _is_costly(self, sizes: Sizes) -> bool:
        for name, shape in self._sizes.shapes.items():
            elements = math.prod(int(sizes.get(size, size)) for size in shape)
            are_tokens = len(shape) == 2 and not self._example[name].is_floating_point()
            if elements * self._weights > _COSTLY * (1 if are_tokens else _NUMBERS_PER_POSITION):
                return True
        return False

    def _require_same(self, sizes: Sizes) -> bool:
        """Raises ExportError on a difference. Returns whether the comparison could run."""
        verdict = self._compare(sizes)
        if not isinstance(verdict, str):
            return verdict <= Outcome.UNSTABLE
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

    def _compare(self, sizes: Sizes) -> Verdict:
        key = frozenset(sizes.items())
        if key not in self._verdicts:
            verdict = self._compare_on(self._example, sizes)
            # The module may reject the values and not the sizes, as when an input holds lengths.
            for other in self._examples[-2:] if self._has_base else []:
                if verdict is Outcome.BOTH_FAIL and other is not self._example:
                    verdict = self._compare_on(other, sizes)
            self._verdicts[key] = verdict
        return self._verdicts[key]

    def _compare_on(self, example: Mapping[str, Tensor], sizes: Sizes) -> Verdict:
        batch = probes.resized(example, self._sizes, sizes)
        outcomes = []
        for training in (True, False):
            if isinstance(verdict := self._compare_in_mode(batch, training), str):
                return verdict
            outcomes.append(verdict)
        return min(outcomes)

    def _compare_in_mode(self, batch: Mapping[str, Tensor], training: bool) -> Verdict:
        mode = _MODES[training]
        got: Results | Exception
        try:
            got = evaluate(self._program, self._values, batch, training)
        except TooLargeError:
            self._failure = "too many activations to compute during an export"
            return Outcome.UNKNOWN
        except Exception as error:
            got = error
        if (want := self._run_eagerly(batch, training)) is None:
            return Outcome.BOTH_FAIL if isinstance(got, Exception) else Outcome.UNKNOWN
        if isinstance(got, Exception):
            return f"{mode}, only the exported graph fails, with {_first_line(got)}"
        if find_difference(got, want) is None:
            return Outcome.SAME
        got, want = without_unstable_results(
            lambda values, inputs: evaluate(self._program, values, inputs, training),
            self._values,
            batch,
            got,
            want,
        )
        difference = find_difference(got, want)
        return Outcome.UNSTABLE if difference is None else f"{mode}, {difference}"

    def _run_eagerly(self, batch: Mapping[str, Tensor], training: bool) -> Results | None:
        try:
            return self._eager(batch, training)
        except Exception as error:
            self._failure = _first_line(error)
            return None


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
