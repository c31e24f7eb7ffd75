"""Intercepts, during a trace, each test of a value that depends on the contents of a tensor.

A trace has no contents, so `paths` decides which side each test takes. The test leaves a marker in
the traced graph, from which `convert` takes its condition.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import FrameSummary
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch._subclasses import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    statically_known_true,
)

from gradmesh.errors import ExportError
from gradmesh.torch_export.patching import patched
from gradmesh.torch_export.sizes import in_example
from gradmesh.torch_export.source_files import describe_place
from gradmesh.torch_export.tracing.callers import calling_frames
from gradmesh.torch_export.tracing.custom_operators import define

# A line that one module tests more often than this is taken for the condition of a loop.
_MOST_TESTS = 256
# This size is not 0 or 1, and many numbers divide it.
_USUAL_SIZE = sympy.Integer(5040)

# The marker tests `fact` if that is symbolic, and else `tensor`.
define("branch(Tensor tensor, SymBool fact, int number) -> ()", lambda *_: None)
MARKER = fx.node.has_side_effect(torch.ops.gradmesh.branch.default)


@dataclass(frozen=True)
class Place:
    """One test in the source."""

    # This is the "file:line" to show to the user.
    line: str
    # This tells apart the tests on that line, and those inside the PyTorch functions that it calls.
    instruction: Hashable
    # A place that states a requirement, as `torch._check` does, is known to fail if it is false.
    is_assertion: bool = False


@dataclass(frozen=True)
class Branch:
    """One run of a test. The same run has the same Branch in every trace of a module."""

    place: Place
    scope: str
    number: int


class BranchRecorder:
    """Answers the tests of one trace with `decide`, and records the answers in `sides`."""

    def __init__(self, decide: Callable[[Branch], bool]) -> None:
        self.sides: dict[Branch, bool] = {}
        self._decide = decide
        self._answers: dict[Hashable, bool] = {}
        self._runs: Counter[Hashable] = Counter()
        self._scopes: dict[int, str] = {}

    @contextmanager
    def recording(self, module: nn.Module, any_input: Any) -> Iterator[None]:
        """Patches the classes, since a TorchFunctionMode would miss tests inside torch's code."""
        self._scopes = {id(part): name for name, part in module.named_modules()}
        size_is_true = torch.SymBool.__bool__

        def test_tensor(tensor: FakeTensor) -> bool:
            if in_example(tensor.numel()) not in (1, None):
                raise RuntimeError("a tensor of several elements is neither true nor false")
            node = traced_node(tensor)
            if node is None or tensor.constant is not None:
                return torch.Tensor.__bool__(tensor)
            known = _compare_with_any_draw(node)
            return self._test(node, tensor, True) if known is None else known

        def test_size(fact: torch.SymBool) -> bool:
            if not free_unbacked_symbols(fact) or _is_inside_operator():
                return bool(size_is_true(fact))  # type: ignore[no-untyped-call]
            for answer, stated in ((True, fact), (False, torch.sym_not(fact))):  # type: ignore[no-untyped-call]
                if statically_known_true(stated):
                    return answer
            return self._test(fact.node.expr, any_input, fact)

        def require(error_type: object, tensor: torch.Tensor, message: object = None) -> None:
            self._test(traced_node(tensor), tensor.all(), True, is_assertion=True)

        with (
            _assuming_usual_sizes(any_input.fake_mode.shape_env),
            patched(FakeTensor, __bool__=test_tensor),
            patched(torch.SymBool, __bool__=test_size),
            patched(torch, _check_tensor_all_with=require),
        ):
            yield

    def _test(
        self, identity: Hashable, tensor: torch.Tensor, fact: Any, is_assertion: bool = False
    ) -> bool:
        """A value that is tested twice gets one answer, since code may rely on that."""
        if identity not in self._answers:
            branch = self._next_branch(is_assertion)
            with torch._C.DisableTorchFunction():  # type: ignore[no-untyped-call]
                MARKER(tensor, fact, len(self.sides))
            self._answers[identity] = self.sides[branch] = is_assertion or self._decide(branch)
        return self._answers[identity]

    def _next_branch(self, is_assertion: bool) -> Branch:
        frames = [frame for frame in calling_frames() if frame.f_code.co_filename != __file__]
        calls = [
            FrameSummary(frame.f_code.co_filename, frame.f_lineno, "", lookup_line=False)
            for frame in frames
        ]
        owners = [self._scopes.get(id(frame.f_locals.get("self"))) for frame in frames]
        depth, scope = next(((n, x) for n, x in enumerate(owners) if x is not None), (0, ""))
        # A helper's test is another one for each line of a module that calls the helper.
        instruction = tuple((frame.f_code, frame.f_lasti) for frame in frames[: depth + 1])
        place = Place(describe_place(calls), instruction, is_assertion)
        self._runs[place, scope] += 1
        if self._runs[place, scope] > _MOST_TESTS:
            raise ExportError(
                "it loops for as long as the contents of a tensor say; loop a fixed number of "
                "times, and keep the finished rows with torch.where"
            )
        return Branch(place, scope, self._runs[place, scope])


@contextmanager
def _assuming_usual_sizes(environment: Any) -> Iterator[None]:
    """Answers PyTorch's own questions about sizes that depend on contents, as for equal ones.

    An operator asks in order to validate its arguments or to find the shape of its result. A rank
    runs the operator whole, so the questions are asked again there of the real sizes.
    """
    evaluate = environment.evaluate_expr

    def evaluate_or_assume(expression: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(expression, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if isinstance(expression, sympy.Expr):
                raise
            usual = dict.fromkeys(free_unbacked_symbols(expression), _USUAL_SIZE)
            return sympy.sympify(bool(expression.xreplace(usual).xreplace(environment.var_to_val)))

    with patched(environment, evaluate_expr=evaluate_or_assume):
        yield


def _is_inside_operator() -> bool:
    """Returns whether the caller computes the shapes of an operator's results."""
    return any(frame.f_code.co_name == "__torch_dispatch__" for frame in calling_frames())


def traced_node(tensor: torch.Tensor) -> fx.Node | None:
    """Returns the node of the running trace that has made `tensor`, if there is one."""
    mode = proxy_tensor.get_proxy_mode()
    slot = proxy_tensor.get_proxy_slot(tensor, mode.tracer, None) if mode else None
    return slot.proxy.node if slot else None


def _compare_with_any_draw(node: fx.Node) -> bool | None:
    """Decides a test such as `torch.rand([]) < 0.0`, whose answer no draw can change."""
    name = str(node.target)
    if name not in [f"aten.{each}.Scalar" for each in ("lt", "le", "gt", "ge")]:
        return None
    draw, limit = node.args
    is_uniform = isinstance(draw, fx.Node) and str(draw.target).startswith("aten.rand.")
    if not is_uniform or not isinstance(limit, int | float) or 0 < limit < 1:
        return None
    return (limit >= 1) == name.startswith("aten.l")
