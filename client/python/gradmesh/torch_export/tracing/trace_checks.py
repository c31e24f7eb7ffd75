"""Records or refuses what torch.export would silently leave out of its graph.

`trace` uses these checks to catch assignments to buffers, Python's random numbers, a specialized
batch size and custom autograd functions.
"""

import os
import random
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import BuiltinFunctionType, CodeType, MethodType
from typing import Any

import numpy as np
import torch

from gradmesh.errors import ExportError
from gradmesh.torch_export.sizes import ROWS, Size
from gradmesh.torch_export.source_files import is_framework
from gradmesh.torch_export.tracing.assumptions import Assumption

ANY_NUMBER_OF_ROWS = "the module must work for any number of rows"

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# These tool ids of sys.monitoring are not reserved for debuggers and profilers.
_MONITORING_IDS = (3, 4)


@contextmanager
def assignments_as_writes(module: torch.nn.Module) -> Iterator[None]:
    """Turns assignments to buffers into in-place copies, so that the trace records them.

    torch.export sees `self.mean = new` only in the outermost module, but sees `copy_` anywhere.
    """
    before = dict(module.named_buffers(remove_duplicate=False))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    yield
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if parameter is not parameters.get(name):
            raise ExportError(f"it replaces the parameter {name!r} when it runs")
    after = dict(module.named_buffers(remove_duplicate=False))
    changed = {name: after.get(name) for name, old in before.items() if after.get(name) is not old}
    writes = []
    for name, new in changed.items():
        old = before[name]
        if new is None or (new.dtype, new.shape) != (old.dtype, old.shape):
            raise ExportError(f"the buffer {name!r} must keep its shape and type")
        path, _, attribute = name.rpartition(".")
        module.get_submodule(path)._buffers[attribute] = old
        # The value is cloned, since it may be another buffer that is about to be overwritten.
        writes.append((old, new.detach().clone()))
    for old, new in writes:
        old.copy_(new)


@contextmanager
def refusing_random_numbers() -> Iterator[None]:
    """Raises ExportError at a draw from Python's or NumPy's generators, which tracing freezes."""
    monitoring, thread = sys.monitoring, threading.get_ident()
    refusals: list[ExportError] = []

    def on_call(code: CodeType, offset: int, function: object, first: object) -> object:
        if is_framework(code.co_filename):
            return monitoring.DISABLE
        if threading.get_ident() == thread and _draws(function, first):
            refusals.append(
                ExportError(
                    "it draws random numbers from Python or NumPy, and the exported graph would "
                    "repeat that one draw in every step; draw with PyTorch, or feed the numbers "
                    "as an input"
                )
            )
            raise refusals[-1]
        return None

    # If no id is free, the parity check still notices that a generator's state has changed.
    tool = next((n for n in _MONITORING_IDS if monitoring.get_tool(n) is None), None)
    with ExitStack() as undo:
        if tool is not None:
            monitoring.use_tool_id(tool, "gradmesh")
            undo.callback(monitoring.free_tool_id, tool)
            undo.callback(monitoring.register_callback, tool, monitoring.events.CALL, None)
            undo.callback(monitoring.set_events, tool, 0)
            monitoring.register_callback(tool, monitoring.events.CALL, on_call)
            monitoring.set_events(tool, monitoring.events.CALL)
        yield
    if refusals:
        # The module caught the error, so it is raised again.
        raise refusals[0]


def _draws(function: Any, first_argument: object) -> bool:
    kind = type(function)
    if kind in (MethodType, BuiltinFunctionType):
        owner = function.__self__
    else:
        owner = None if issubclass(kind, type) else first_argument
    if not issubclass(type(owner), _GENERATORS):
        return function is os.urandom
    name = getattr(function, "__name__", "")
    return hasattr(owner, name) and "state" not in name


def check_batch_size_is_dynamic(
    rows: Any, assumptions: Iterable[Assumption], input_sizes: Mapping[Size, Size]
) -> None:
    """Raises ExportError if tracing has specialized the batch size to a constant."""
    if (size := rows.node.expr).is_number:
        places = (
            f" at {each.place}"
            for each in assumptions
            if each.fact.is_Equality and each.fact.xreplace(input_sizes).free_symbols == {ROWS}
        )
        raise ExportError(f"{ANY_NUMBER_OF_ROWS}, but needs {size}{next(places, '')}")


def check_no_python_backward(outputs: Iterable[torch.Tensor]) -> None:
    """Refuses a custom autograd.Function, since a trace has its forward but not its backward."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    names = {
        type(step).__name__.removesuffix("Backward")
        for step in seen
        if isinstance(step, torch.autograd.function.BackwardCFunction)
    }
    if names:
        raise ExportError(
            f"gradmesh cannot export the backward pass of {', '.join(sorted(names))}, which is "
            "written in Python; express the gradient with detach()"
        )
