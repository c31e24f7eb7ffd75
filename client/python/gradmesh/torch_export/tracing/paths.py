"""Chooses the traces that together show both sides of a module's branches on tensors' contents.

A *check* is a test with a side that raises an error, and a *fork* is any other test. The *base*
trace takes, at each fork, the side that does more. The other traces differ from it at a few forks.
"""

import dis
import io
import itertools
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from types import FrameType, TracebackType

from torch import fx

from gradmesh.errors import ExportError
from gradmesh.torch_export.source_files import is_framework
from gradmesh.torch_export.tracing.branch_points import Branch, BranchRecorder, Place
from gradmesh.torch_export.tracing.trace import Trace

_MOST_SINGLE_FLIPS = 64
_MOST_PAIRS = 15
# These parts of PyTorch check values, as a module does.
_CHECKING_MODULES = ("torch.nn.functional", "torch.distributions")
_LONGEST_MESSAGE = 300

type _Flips = Callable[[Branch], bool]


@dataclass(frozen=True)
class Paths:
    """The traces of one mode."""

    base: Trace
    # Each fork takes its other side in one of these.
    variants: list[Trace]
    # These take several other sides at once, to show whether the forks are independent.
    combinations: list[Trace]
    # Maps each check to the message of a job that fails it.
    checks: Mapping[Place, str]

    @property
    def traces(self) -> list[Trace]:
        return [self.base, *self.variants, *self.combinations]

    @property
    def lines_behind_forks(self) -> set[str]:
        """Returns the lines that test a size in some of the traces only."""
        lines = [{x.place for x in trace.assumptions if x.is_own} for trace in self.traces]
        return lines[0].union(*lines) - lines[0].intersection(*lines)


class PathFinder:
    """Explores a module in one mode."""

    def __init__(self, trace: Callable[[BranchRecorder], Trace]) -> None:
        self._checks: dict[Place, str] = {}
        self._base_sides: dict[Place, bool] = {}
        self._trace = trace

    def find(self, one_at_a_time: bool) -> Paths:
        """Flips every other run of a fork in one trace, unless `one_at_a_time` is set."""
        base, opposites = self._find_base()

        def flipping(branches: Collection[Branch]) -> Trace:
            found = self._run(branches.__contains__, base)
            if isinstance(found, ExportError):
                raise entangled(next(iter(branches))) from found
            return found

        runs = {place: [b for b in base.sides if b.place == place] for place in opposites}
        variants, combinations = [], []
        for place, opposite in opposites.items():
            own = runs[place]
            if len(own) == 1 or _code_of(opposite) == _code_of(base):
                variants.append(opposite)
                continue
            found = [] if one_at_a_time else [flipping(own[::2]), flipping(own[1::2])]
            # A run that ends a loop keeps the later ones of its trace from being reached.
            if not found or any(b not in found[n % 2].sides for n, b in enumerate(own)):
                if len(own) > _MOST_SINGLE_FLIPS:
                    raise entangled(own[0])
                found = [flipping([branch]) for branch in own]
            variants += found
            combinations.append(opposite)
            if len(own) > 2:
                combinations.append(flipping([b for n, b in enumerate(own) if n % 3 != 2]))
        # A fork that changes nothing by itself may set a flag that matters together with another.
        sets = list(itertools.combinations(runs, 2))[:_MOST_PAIRS] + [tuple(runs)] * (len(runs) > 2)
        combinations += [flipping([b for place in each for b in runs[place]]) for each in sets]
        for trace in variants + combinations:
            for branch in self._forks(trace):
                if branch not in base.sides:
                    raise entangled(branch)
        return Paths(base, variants, combinations, self._checks)

    def _find_base(self) -> tuple[Trace, dict[Place, Trace]]:
        """Also returns, for each fork's place, the trace in which all its runs are flipped."""
        base = self._run(lambda _: False, None)
        if isinstance(base, ExportError):
            raise base
        opposites: dict[Place, Trace] = {}
        while place := next((b.place for b in self._forks(base) if b.place not in opposites), None):
            other = self._run(lambda branch: branch.place == place, base)
            if isinstance(other, ExportError):
                self._checks[place] = _message(place, other)
                continue
            if self._extent(other) > self._extent(base):
                self._base_sides[place] = not self._base_sides.get(place, False)
                base, other, opposites = other, base, {}
            opposites[place] = other
        return base, opposites

    def _run(self, flips: _Flips, base: Trace | None) -> Trace | ExportError:
        """Returns the error if the module itself raises one, whatever new tests answer."""
        known = {branch.place for branch in base.sides} if base else set()
        checks: dict[Place, str] = {}

        def decide(branch: Branch) -> bool:
            side = branch.place in checks or self._base_sides.get(branch.place, False)
            return side != flips(branch)

        while True:
            recorder = BranchRecorder(decide)
            try:
                # A side that the data may never take should not print its warnings.
                with redirect_stdout(io.StringIO() if base else sys.stdout):
                    trace = self._trace(recorder)
            except ExportError as error:
                last = next((b.place for b in reversed(recorder.sides)), None)
                if last is None or not _is_deliberate(error.__cause__):
                    raise
                is_settled = last in known or last in checks or last in self._checks
                is_settled |= last.is_assertion
                causes = [
                    b for b in recorder.sides if (flips(b) if is_settled else b.place == last)
                ]
                if len(causes) > 1:
                    # The module raises the error only if several tests come out a certain way.
                    raise entangled(causes[0]) from error
                if is_settled:
                    return error
                checks[last] = _message(last, error)
            else:
                assertions = [b.place for b in trace.sides if b.place.is_assertion]
                self._checks |= {place: _message(place) for place in assertions} | checks
                self._base_sides |= dict.fromkeys(checks, True)
                return trace

    def _forks(self, trace: Trace) -> list[Branch]:
        return [branch for branch in trace.sides if branch.place not in self._checks]

    def _extent(self, trace: Trace) -> tuple[int, int]:
        return len(self._forks(trace)), sum(len(each.graph.nodes) for each in _graphs(trace))


def entangled(branch: Branch) -> ExportError:
    return ExportError(
        f"the module branches on the contents of a tensor at {branch.place.line}, and what the two "
        "sides do depends on its other branches; compute both sides, and select with torch.where"
    )


def _graphs(trace: Trace) -> list[fx.GraphModule]:
    parts = trace.exported.graph_module.modules()
    return [part for part in parts if isinstance(part, fx.GraphModule)]


def _code_of(trace: Trace) -> list[str]:
    nodes = (node for each in _graphs(trace) for node in each.graph.nodes)
    return [f"{node.target} {node.args} {node.kwargs}" for node in nodes]


def _is_deliberate(error: BaseException | None) -> bool:
    """Returns whether the error comes from a `raise` or an `assert` of the module.

    Such a statement may itself fail in a trace, as when its message quotes a tensor's contents.
    """
    entries: list[TracebackType] = []
    entry = None if isinstance(error, ExportError) or error is None else error.__traceback__
    while entry is not None:
        if _may_check(entry.tb_frame):
            entries.append(entry)
        entry = entry.tb_next
    if not entries:
        return False
    for instruction in dis.get_instructions(entries[-1].tb_frame.f_code):
        ends_statement = instruction.opname.startswith(("RETURN", "JUMP", "POP_JUMP", "RAISE"))
        if instruction.offset >= entries[-1].tb_lasti and ends_statement:
            return instruction.opname == "RAISE_VARARGS"
    return False


def _may_check(frame: FrameType) -> bool:
    is_layer: bool = frame.f_globals.get("__name__", "").startswith(_CHECKING_MODULES)
    return (
        is_layer or not is_framework(frame.f_code.co_filename) or frame.f_code.co_name == "_assert"
    )


def _message(place: Place, error: ExportError | None = None) -> str:
    message = f"the data fails the module's check at {place.line}"
    if error is None:
        return message
    cause = error.__cause__ or error
    *_, (innermost, _) = traceback.walk_tb(cause.__traceback__)
    is_readable = _may_check(innermost)
    text = str(cause).strip().partition("\n")[0][:_LONGEST_MESSAGE] if is_readable else ""
    return f"{message}: {text}" if text else message
