"""Records the shape guards of a trace, each with the source line that caused it.

PyTorch's own list of guards is not enough. It omits whatever follows from an earlier guard, and
every comparison with 0 or 1, since tracing assumes that a size is 2 or more. `conditions` turns the
recorded assumptions into checks that the engine makes on the data.
"""

import enum
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import FrameSummary
from types import FrameType
from typing import Any

import sympy
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import IsNonOverlappingAndDenseIndicator, Max

from gradmesh.torch_export.patching import patched
from gradmesh.torch_export.source_files import describe_place, is_framework

# These functions compare sizes to decide the shapes or the number of their results.
_SLICING = re.compile(r"__[gs]etitem__|narrow|.*split.*|chunk|unbind|_decompose")
# Helpers with such names test memory layout, which a Program does not record.
_ABOUT_STORAGE = re.compile("stride|contiguous|overlapping|storage")


class Cause(enum.IntEnum):
    """Why tracing tested a guard. The more certainly a guard matters, the earlier it is listed."""

    # The module's own code turned a size into a Python number, as `range` does.
    NUMBER = enum.auto()
    # The module's own code compared sizes.
    BRANCH = enum.auto()
    # A PyTorch function took the shape of its result from the answer.
    SHAPE = enum.auto()
    # A PyTorch function would have raised an error for the other answer.
    CHECK = enum.auto()
    # A PyTorch function made any other comparison. Nearly all of these only choose a fast path.
    OTHER = enum.auto()


@dataclass(frozen=True)
class Assumption:
    """A shape guard: a relation between symbolic sizes, and the "file:line" that tested it."""

    fact: sympy.Basic
    place: str
    cause: Cause

    @property
    def is_own(self) -> bool:
        """Whether the module's own code tested the fact, and not a PyTorch function."""
        return self.cause <= Cause.BRANCH


class AssumptionRecorder:
    """Hooks into the ShapeEnv of `rows`, the symbolic batch size, to see every guard evaluated."""

    def __init__(self, rows: Any) -> None:
        self._environment = rows.node.shape_env
        self._found: dict[tuple[sympy.Basic, Cause], Assumption] = {}
        self._outermost: FrameType | None = None
        # This is the name of the PyTorch function that is running, or None in the module's own
        # code.
        self._function: str | None = None
        self._is_checking = False

    @property
    def assumptions(self) -> list[Assumption]:
        return list(self._found.values())

    @contextmanager
    def recording(self, caller: FrameType | None) -> Iterator[None]:
        """Records guards while the body runs. `caller` is the frame that calls the module."""
        evaluate, expect_true = self._environment.evaluate_expr, SymNode.expect_true
        answered: set[tuple[sympy.Basic, str, bool]] = set()

        def evaluate_and_record(
            expression: sympy.Basic, hint: object = None, *args: Any, **kwargs: Any
        ) -> Any:
            # The ShapeEnv must learn which sizes are equal. PyTorch's functions make thousands of
            # other comparisons, which the example answers far faster than SymPy does.
            is_equality = isinstance(expression, sympy.Eq if hint else sympy.Ne)
            if isinstance(hint, bool) and self._function is not None and not is_equality:
                if (question := (expression, self._function, self._is_checking)) not in answered:
                    answered.add(question)
                    self._record(expression, hint)
                return sympy.true if hint else sympy.false
            result = evaluate(expression, hint, *args, **kwargs)
            self._record(expression, result)
            return result

        def check(node: Any, *args: Any) -> Any:
            before, self._is_checking = self._is_checking, True
            try:
                return expect_true(node, *args)  # type: ignore[no-untyped-call]
            finally:
                self._is_checking = before

        with (
            patched(self, _outermost=caller),
            patched(self._environment, evaluate_expr=evaluate_and_record),
            patched(SymNode, expect_true=check),
            # Before a floor, PyTorch would guard on whether each division inside it is exact.
            patched(self._environment, _simplify_floor_div=lambda size: size),
        ):
            yield

    @contextmanager
    def inside(self, function: object) -> Iterator[None]:
        """Attributes the guards in the body to the PyTorch function `function`."""
        before, self._function = self._function, getattr(function, "__name__", "")
        try:
            yield
        finally:
            self._function = before

    def _record(self, expression: sympy.Basic, result: Any) -> None:
        if not expression.free_symbols:
            return
        fact = _as_fact(expression, result)
        cause = self._cause_of(expression, fact)
        if (fact, cause) in self._found:
            return
        calls = self._calls()
        if cause <= Cause.BRANCH or not _is_about_storage(fact, calls):
            self._found[fact, cause] = Assumption(fact, describe_place(calls), cause)

    def _cause_of(self, expression: sympy.Basic, fact: sympy.Basic) -> Cause:
        if self._function is None:
            return Cause.NUMBER if isinstance(expression, sympy.Expr) else Cause.BRANCH
        is_slicing = _SLICING.fullmatch(self._function) and not fact.has(sympy.Ne)
        if is_slicing or isinstance(fact, sympy.Eq):
            return Cause.SHAPE
        return Cause.CHECK if self._is_checking else Cause.OTHER

    def _calls(self) -> list[FrameSummary]:
        """Returns the call stack up to the module's own code, innermost first.

        The frames are summarized, since a live frame would keep its tensors and break tracing.
        """
        calls = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost:
            code = frame.f_code
            calls.append(
                FrameSummary(code.co_filename, frame.f_lineno, code.co_name, lookup_line=False)
            )
            frame = frame.f_back if is_framework(code.co_filename) else None
        return calls


def _is_about_storage(fact: sympy.Basic, calls: list[FrameSummary]) -> bool:
    helpers = [call.name for call in calls if is_framework(call.filename)]
    # A convolution tests equalities to choose a memory format, and bounds to check its input.
    if any(map(_ABOUT_STORAGE.search, helpers)) or ("conv" in helpers and fact.has(sympy.Eq)):
        return True
    # A symbolic stride is a product of factors max(1, size).
    is_stride = isinstance(fact, sympy.Eq) and any(1 in each.args for each in fact.atoms(Max))
    return is_stride or bool(fact.has(IsNonOverlappingAndDenseIndicator))


def _as_fact(expression: sympy.Basic, result: Any) -> sympy.Basic:
    if isinstance(expression, sympy.Expr):
        return sympy.Eq(expression, result, evaluate=False)
    return expression if result else sympy.Not(expression)
