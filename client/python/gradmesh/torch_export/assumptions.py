"""Records what a trace takes for granted about the sizes of its inputs, and on which line.

PyTorch's own list of guards is not enough. It omits whatever follows from an earlier guard, and
every comparison with 0 or 1, since tracing assumes that a size is 2 or more.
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

# The sizes or the number of these functions' results depend on comparisons of sizes.
_SLICING = re.compile(r"__[gs]etitem__|narrow|.*split.*|chunk|unbind")
# PyTorch's helpers with such names ask how a tensor is stored, which a Program does not record.
_ABOUT_STORAGE = re.compile("stride|contiguous|overlapping|storage|cache_entry|^conv$")


@dataclass(frozen=True)
class Assumption:
    fact: sympy.Basic
    place: str
    # The module's code branches on the fact, as opposed to a function of PyTorch that it calls.
    is_own: bool


class AssumptionRecorder:
    def __init__(self, rows: Any) -> None:
        self._environment = rows.node.shape_env
        self._found: dict[tuple[sympy.Basic, bool], Assumption] = {}
        self._outermost: FrameType | None = None
        # The name of the function of PyTorch that is running, if any.
        self._function: str | None = None

    @property
    def assumptions(self) -> list[Assumption]:
        return list(self._found.values())

    @contextmanager
    def recording(self, caller: FrameType | None) -> Iterator[None]:
        """`caller` is the frame that calls the module."""
        evaluate = self._environment.evaluate_expr

        def evaluate_and_record(expression: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
            result = evaluate(expression, *args, **kwargs)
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
        before, self._function = self._function, getattr(function, "__name__", "")
        try:
            yield
        finally:
            self._function = before

    def _record(self, fact: sympy.Basic) -> None:
        is_own = self._function is None
        if (fact, is_own) in self._found:
            return
        # Functions also look for special cases, in which they give the same result another way.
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
        """Innermost first. A frame that is kept would keep its tensors, and so derail tracing."""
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
    """A stride is a product of factors max(1, size)."""
    return isinstance(fact, sympy.Eq) and any(1 in each.args for each in fact.atoms(Max))


def _is_about_storage(call: FrameSummary) -> bool:
    return is_framework(call.filename) and _ABOUT_STORAGE.search(call.name) is not None


def _as_fact(expression: sympy.Basic, result: Any) -> sympy.Basic:
    if isinstance(expression, sympy.Expr):
        return sympy.Eq(expression, result, evaluate=False)
    return expression if result else sympy.Not(expression)
