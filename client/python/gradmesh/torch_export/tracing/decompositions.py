"""Decomposes, during tracing, each ATen operator that a Program cannot hold into ones that it can.

An operator is kept whole if the registry lists it or a translation knows it. Any other is replaced
by the calls that PyTorch itself would make for it, and those are treated in the same way. A call
with no decomposition is traced as it is, and refused if an output needs it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves

from gradmesh.errors import ExportError
from gradmesh.torch_export.conversion import layers, operators
from gradmesh.torch_export.patching import patched
from gradmesh.torch_export.tracing.assumptions import AssumptionRecorder
from gradmesh.torch_export.tracing.callers import calling_frames
from gradmesh.torch_export.tracing.own_decompositions import OWN_DECOMPOSITIONS
from gradmesh.torch_export.tracing.result_shapes import RESULTS, trace_whole

type _Decomposition = Callable[..., Any]


class _FixedSizeError(Exception):
    """A decomposition needs a dynamic size as a plain integer."""


class Decompositions(dict[OpOverload, _Decomposition]):
    """The tracer's table of decompositions, which finds each entry when it is asked for."""

    def __init__(self, rows: Any, recorder: AssumptionRecorder) -> None:
        super().__init__()
        self._rows = rows
        self._recorder = recorder
        # A decomposition may call its own operator, with simpler arguments.
        self._running: set[_Decomposition] = set()
        self._may_fix_sizes = False

    def __bool__(self) -> bool:
        return True

    def __contains__(self, op: object) -> bool:
        return isinstance(op, OpOverload) and bool(_candidates(op))

    def __missing__(self, op: OpOverload) -> _Decomposition:
        return partial(self._decompose, op)

    def _decompose(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """Traces the first candidate that keeps all sizes dynamic, or else the first that works.

        The nodes of an abandoned candidate stay in the trace, where nothing uses them.
        """
        candidates = [each for each in _candidates(op) if each not in self._running]
        fixing = []
        for candidate in candidates:
            try:
                with self._watching(candidate, may_fix_sizes=False):
                    result = candidate(*args, **kwargs)
            except _FixedSizeError:
                fixing.append(candidate)
                continue
            if result is not NotImplemented:
                return result
        if not fixing:
            return NotImplemented
        if self._running and not self._may_fix_sizes:
            raise _FixedSizeError
        with self._watching(fixing[0], may_fix_sizes=True):
            result = fixing[0](*args, **kwargs)
        if self._rows.node.expr.is_number:
            raise ExportError(f"PyTorch can trace {op} only for a fixed number of rows")
        return result

    @contextmanager
    def _watching(self, candidate: _Decomposition, may_fix_sizes: bool) -> Iterator[None]:
        environment = self._rows.node.shape_env
        evaluate = environment.evaluate_expr

        def watch(expression: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
            if not expression.free_symbols:
                return evaluate(expression, *args, **kwargs)
            if isinstance(expression, sympy.Expr) and not self._may_fix_sizes:
                raise _FixedSizeError
            # A decomposition's own comparisons choose the calls that it makes. Those inside one of
            # these calls only choose a fast path, as they do in any other call.
            if not _is_in_decomposition():
                return evaluate(expression, *args, **kwargs)
            with self._recorder.inside(self._decompose):
                return evaluate(expression, *args, **kwargs)

        before, self._may_fix_sizes = self._may_fix_sizes, may_fix_sizes
        watcher = evaluate if self._running else watch
        self._running.add(candidate)
        try:
            with patched(environment, evaluate_expr=watcher):
                yield
        finally:
            self._running.remove(candidate)
            self._may_fix_sizes = before


def _is_in_decomposition() -> bool:
    """Returns whether a decomposition is running its own code, and not a call that it made."""
    own = Decompositions._decompose.__code__
    ends = own, proxy_tensor.proxy_call.__code__, trace_whole.__code__
    return next(frame.f_code for frame in calling_frames() if frame.f_code in ends) is own


def _is_known(name: str) -> bool:
    translations = operators.TRANSLATIONS, layers.TRANSLATIONS
    return f"aten.{name}" in operators.ALLOWED or any(name in each for each in translations)


@cache
def _candidates(op: OpOverload) -> list[_Decomposition]:
    """Returns the ways to trace a call, the best first. Each may return NotImplemented."""
    if op.namespace == "prims":
        return [op.impl_aten] if hasattr(op, "impl_aten") else []
    schema, name = op._schema, op.overloadpacket.__name__
    # The exporter has its own forms of random operators, and of those that give no tensor.
    gives_tensor = any("Tensor" in str(each.type) for each in schema.returns)
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or not gives_tensor:
        return []
    if any(each.is_out for each in schema.arguments):
        return [partial(_into_out, op)]
    candidates = [OWN_DECOMPOSITIONS[name]] if name in OWN_DECOMPOSITIONS else []
    if schema.is_mutable and torch.Tag.inplace_view not in op.tags:
        pure = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
        if pure != name and hasattr(torch.ops.aten, pure):
            is_traced_whole = _is_known(pure) and pure not in RESULTS
            return [] if is_traced_whole else [partial(_in_place, getattr(torch.ops.aten, pure))]
    if name in RESULTS:
        candidates.append(partial(trace_whole, op))
    if _is_known(name.removesuffix("_")) or _is_known(name):
        return candidates
    # A composite operator has no derivative of its own, so its kernel gives PyTorch's gradient.
    if op._can_decompose():
        candidates.append(partial(op.decompose))
    if op in decomposition_table:
        candidates.append(decomposition_table[op])
    return candidates


def _in_place(pure: _Decomposition, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(pure(x, *args, **kwargs))


def _into_out(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Computes a call with `out=` by its functional form, unless the call resizes `out`."""
    targets = [kwargs.pop(each.name) for each in op._schema.arguments if each.is_out]
    results = tree_leaves(op.overloadpacket(*args, **kwargs))
    pairs = list(zip(tree_leaves(targets), results, strict=True))
    if any(target.shape != result.shape for target, result in pairs):
        return NotImplemented
    for target, result in pairs:
        target.copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)
