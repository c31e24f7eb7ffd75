"""Runs torch.export on a module in its current mode, with dynamic shapes, for `assemble`."""

import inspect
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from gradmesh.errors import ExportError
from gradmesh.torch_export.hugging_face import masks_without_vmap
from gradmesh.torch_export.python_state import Snapshot
from gradmesh.torch_export.sizes import Size, size_of_input
from gradmesh.torch_export.source_files import is_framework
from gradmesh.torch_export.tracing.assumptions import Assumption, AssumptionRecorder
from gradmesh.torch_export.tracing.autograd_functions import (
    redirect_hooked_tensors,
    tracing_backward_passes,
)
from gradmesh.torch_export.tracing.branch_points import Branch, BranchRecorder
from gradmesh.torch_export.tracing.draw_tracing import tracing_draws
from gradmesh.torch_export.tracing.experts import grouped_experts
from gradmesh.torch_export.tracing.fast_tracing import cached_symbolic_work, without_unused_passes
from gradmesh.torch_export.tracing.float64 import MatchedFloats, traced_type
from gradmesh.torch_export.tracing.module_casts import skipping_idle_casts
from gradmesh.torch_export.tracing.python_numbers import python_functions_on_sizes
from gradmesh.torch_export.tracing.substitutes import Substitutes
from gradmesh.torch_export.tracing.trace_checks import (
    assignments_as_writes,
    check_batch_size_is_dynamic,
    check_no_python_backward,
    refusing_random_numbers,
)


@dataclass(frozen=True)
class Trace:
    """The ExportedProgram of one mode, with what was observed while it was traced."""

    exported: ExportedProgram
    modules: frozenset[str]
    outputs: list[str]
    # Maps the original symbol of each dynamic input dimension to its name in a condition.
    input_sizes: dict[Size, Size]
    assumptions: list[Assumption]
    # These are the paths of the Python objects that the call changed.
    changed: list[str]
    # The trace took these sides at its tests of tensors' contents, in this order.
    sides: dict[Branch, bool]

    @property
    def inputs(self) -> list[torch.Tensor]:
        names = self.exported.graph_signature.user_inputs
        return [node.meta["val"] for node in self.exported.graph.nodes if node.name in names]

    def scope(self, node: fx.Node) -> str:
        """Returns the name of the innermost submodule that `node` was traced in."""
        # Nodes that tracing itself adds have paths that name no submodule.
        paths = [own_name(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return next((path for path in reversed(paths) if path in self.modules), "")


def own_name(traced: str) -> str:
    """Converts a name in the trace to the name in the user's module, without the wrapper."""
    return traced.removeprefix("module.") if traced != "module" else ""


class _NeedsContentsError(Exception):
    """The module needs a value that only the contents of a tensor can give."""


class _FlatWrapper(nn.Module):
    """Wraps the module to take and return flat tensors, and installs the tracing hooks."""

    def __init__(
        self,
        module: nn.Module,
        inputs: list[str],
        branches: BranchRecorder,
        report: Callable[..., None],
    ) -> None:
        super().__init__()
        self.module = module
        self._inputs = inputs
        # Tracing undoes changes to a module's attributes, so results are passed out by a callback.
        self._report = report
        self._recording_branches = branches.recording

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self._inputs, tensors, strict=True))
        input_sizes = {
            size.node.expr: size_of_input(name, dimension)
            for name, tensor in inputs.items()
            for dimension, size in enumerate(list[Any](tensor.shape))
            if isinstance(size, torch.SymInt)
        }
        rows = tensors[0].shape[0]
        for tensor in tensors[1:]:
            torch._check(tensor.shape[0] == rows)  # type: ignore[no-untyped-call]
        recorder, floats = AssumptionRecorder(rows), MatchedFloats(self.module)
        before = Snapshot(self.module, copies_tensors=False)
        with (
            cached_symbolic_work(tensors[0]),
            python_functions_on_sizes(),
            assignments_as_writes(self.module),
            recorder.recording(inspect.currentframe()),
            refusing_random_numbers(),
            self._recording_branches(self.module, tensors[0]),
            tracing_backward_passes(),
            tracing_draws(),
            grouped_experts(),
            masks_without_vmap(),
            skipping_idle_casts(),
            Substitutes(rows, recorder),
            floats,
        ):
            try:
                outputs = dict(named_tensors(self.module(**inputs)))
            except GuardOnDataDependentSymNode as error:
                # torch.export would print the whole graph for an error of that type.
                raise _NeedsContentsError().with_traceback(error.__traceback__) from error
        check_batch_size_is_dynamic(rows, recorder.assumptions, input_sizes)
        check_no_python_backward(outputs.values())
        self._report(
            outputs=list(outputs),
            input_sizes=input_sizes,
            assumptions=recorder.assumptions,
            changed=before.changes(
                Snapshot(self.module, copies_tensors=False), with_new_keys=False
            ),
        )
        return tuple(outputs.values())


def trace(module: nn.Module, inputs: Mapping[str, torch.Tensor], branches: BranchRecorder) -> Trace:
    """Traces the module, or raises ExportError. Like any call, this may modify the module."""
    shapes = tuple([Dim.AUTO if n > 1 else Dim.STATIC for n in x.shape] for x in inputs.values())
    findings: dict[str, Any] = {"sides": branches.sides}
    flat = _FlatWrapper(module, list(inputs), branches, findings.update)
    try:
        with (
            torch.enable_grad(),
            warnings.catch_warnings(),
            _without_logs(),
            without_unused_passes(),
        ):
            # The parity check decides whether an assigned attribute matters.
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            exported = torch.export.export(flat, tuple(inputs.values()), dynamic_shapes=(shapes,))
    except Exception as error:
        raise ExportError(_explain(error)) from error
    redirect_hooked_tensors(exported.graph_module)
    if not findings["outputs"]:
        raise ExportError("the module must return a tensor, or a dict, list or tuple with one")
    return Trace(exported, frozenset(name for name, _ in module.named_modules()), **findings)


@contextmanager
def _without_logs() -> Iterator[None]:
    """PyTorch logs a traceback for each error in a trace, and a module logs for sides not taken."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        yield
    finally:
        logging.disable(before)


def traceable(example_inputs: Mapping[str, object]) -> dict[str, torch.Tensor]:
    """Validates the example, and returns zero tensors of its shapes to trace with.

    The tensors are new, because tracing would treat one tensor under two names as one input.
    """
    inputs = {}
    for name, tensor in example_inputs.items():
        if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0 or tensor.numel() == 0:
            raise ExportError(f"the example input {name!r} must be a tensor with one or more rows")
        inputs[name] = torch.zeros(tensor.shape, dtype=traced_type(tensor))
    rows = {name: len(tensor) for name, tensor in inputs.items()}
    if len(set(rows.values())) != 1:
        raise ExportError(f"the example inputs must agree on a number of rows, but have {rows}")
    # Tracing specializes a size of 1, so a single row is doubled.
    return {name: torch.cat([x, x]) if len(x) == 1 else x for name, x in inputs.items()}


def named_tensors(returned: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors in a module's result, named by their paths, such as "hidden_states.0"."""
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    elif hasattr(returned, "__dataclass_fields__") and not isinstance(returned, Mapping):
        returned = vars(returned)
    match returned:
        case torch.Tensor():
            yield path or "output", returned
        case Mapping():
            for key, item in returned.items():
                yield from named_tensors(item, f"{path}.{key}" if path else str(key))
        case list() | tuple():
            yield from named_tensors(dict(enumerate(returned)), path or "output")


def _explain(error: Exception) -> str:
    places = [
        f" at {frame.filename}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line and not is_framework(frame.filename)
    ]
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    if isinstance(error, _NeedsContentsError):
        cause = (
            "it needs a Python integer, such as the length of a loop or an index into a list, from "
            "the contents of a tensor; loop a fixed number of times, and select with a mask"
        )
    elif isinstance(error, ExportError):
        cause = str(error)
    return f"the module cannot be traced{places[-1] if places else ''}: {cause}"
