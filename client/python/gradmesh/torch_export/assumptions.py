"""Records the shape guards of a trace, each with the source line that caused it.

PyTorch's own list of guards is not enough. It omits whatever follows from an earlier guard, and
every comparison with 0 or 1, since tracing assumes that a size is 2 or more. `conditions` turns the
recorded assumptions into checks that the engine makes on the data.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import FrameSummary
from types import FrameType
from typing import Any

import sympy
from torch.utils._sympy.functions import Max

from gradmesh.torch_export.source_files import describe_place, is_framework

# These functions compare sizes to decide the shapes or the number of their results.
_SLICING = re.compile(r"__[gs]etitem__|narrow|.*split.*|chunk|unbind")
# PyTorch's helpers with such names test memory layout, which a Program does not record.
_ABOUT_STORAGE = re.compile("stride|contiguous|overlapping|storage|cache_entry|^conv$")


@dataclass(frozen=True)
class Assumption:
    """A shape guard: a relation between symbolic sizes, and the "file:line" that tested it."""

    fact: sympy.Basic
    place: str
    # This is true if the module's own code tested the fact, and false if a PyTorch function did.
    is_own: bool


class AssumptionRecorder:
    """Hooks into the ShapeEnv of `rows`, the symbolic batch size, to see every guard evaluated."""

    def __init__(self, rows: Any) -> None:
        self._environment = rows.node.shape_env
        self._found: dict[tuple[sympy.Basic, bool], Assumption] = {}
        self._outermost: FrameType | None = None
        # This is the name of the PyTorch function that is running, or None in the module's own
        # code.
        self._function: str | None = None

    @property
    def assumptions(self) -> list[Assumption]:
        return list(self._found.values())

    @contextmanager
    def recording(self, caller: FrameType | None) -> Iterator[None]:
        """Records guards while the body runs. `caller` is the frame that calls the module."""
        evaluate = self._environment.evaluate_expr
        answered: set[tuple[sympy.Basic, str]] = set()

        def evaluate_and_record(
            expression: sympy.Basic, hint: object = None, *args: Any, **kwargs: Any
        ) -> Any:
            # The ShapeEnv must learn which sizes are equal. PyTorch's functions make thousands of
            # other comparisons, which the example answers far faster than SymPy does.
            is_equality = isinstance(expression, sympy.Eq if hint else sympy.Ne)
            if isinstance(hint, bool) and self._function is not None and not is_equality:
                if (expression, self._function) not in answered and expression.free_symbols:
                    self._record(_as_fact(expression, hint))
                answered.add((expression, self._function))
                return sympy.true if hint else sympy.false
            result = evaluate(expression, hint, *args, **kwargs)
            if expression.free_symbols:
                self._record(_as_fact(expression, result))
            return result

        self._outermost = caller
        self._environment.evaluate_expr = evaluate_and_record
        try:
            yield
        finally:
            del self._environment.evaluate_expr
            self._outermost = None

    @contextmanager
    def inside(self, function: object) -> Iterator[None]:
        """Attributes the guards in the body to the PyTorch function `function`."""
        before, self._function = self._function, getattr(function, "__name__", "")
        try:
            yield
        finally:
            self._function = before

    def _record(self, fact: sympy.Basic) -> None:
        is_own = self._function is None
        if (fact, is_own) in self._found:
            return
        # PyTorch's functions also test for fast paths, whose guards do not affect the result.
        if not is_own and (
            fact.has(sympy.Ne)
            or _is_about_strides(fact)
            or not (isinstance(fact, sympy.Eq) or _SLICING.fullmatch(self._function or ""))
        ):
            return
        calls = self._calls()
        if is_own or not any(map(_is_about_storage, calls)):
            self._found[fact, is_own] = Assumption(fact, describe_place(calls), is_own)

    def _calls(self) -> list[FrameSummary]:
        """Returns the call stack, innermost first.

        The frames are summarized, since a live frame would keep its tensors and break tracing.
        """
        calls = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost:
            code = frame.f_code
            calls.append(
                FrameSummary(code.co_filename, frame.f_lineno, code.co_name, lookup_line=False)
            )
            frame = frame.f_back
        return calls


def _is_about_strides(fact: sympy.Basic) -> bool:
    """Recognizes a symbolic stride, which is a product of factors max(1, size)."""
    return isinstance(fact, sympy.Eq) and any(1 in each.args for each in fact.atoms(Max))


def _is_about_storage(call: FrameSummary) -> bool:
    return is_framework(call.filename) and _ABOUT_STORAGE.search(call.name) is not None


def _as_fact(expression: sympy.Basic, result: Any) -> sympy.Basic:
    if isinstance(expression, sympy.Expr):
        return sympy.Eq(expression, result, evaluate=False)
    return expression if result else sympy.Not(expression)
