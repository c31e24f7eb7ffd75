"""Records or refuses what tracing would leave out of its graph without a word."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from gradmesh.errors import ExportError
from gradmesh.torch_export.sizes import ROWS

_ANY_NUMBER = "the module must work for any number of rows"


@contextmanager
def assignments_as_writes(module: torch.nn.Module) -> Iterator[None]:
    """Tracing sees `self.mean = new` only in the outermost module, but sees any `copy_`."""
    before = dict(module.named_buffers(remove_duplicate=False))
    yield
    after = dict(module.named_buffers(remove_duplicate=False))
    changed = {name: after.get(name) for name, old in before.items() if after.get(name) is not old}
    writes = []
    for name, new in changed.items():
        old = before[name]
        if new is None or (new.dtype, new.shape) != (old.dtype, old.shape):
            raise ExportError(f"the buffer {name!r} must keep its shape and type")
        path, _, attribute = name.rpartition(".")
        module.get_submodule(path)._buffers[attribute] = old
        # One buffer may have been given another's tensor, which is about to change.
        writes.append((old, new.detach().clone()))
    for old, new in writes:
        old.copy_(new)


def check_any_number_of_rows(rows: Any, internal_guards: set[object]) -> None:
    """`internal_guards` are what PyTorch's functions assumed, and not the module's own code."""
    symbol, environment = rows.node.expr, rows.node.shape_env
    if symbol.is_number:
        raise ExportError(f"{_ANY_NUMBER}, but needs {symbol}; write x.shape[0] for len(x)")
    for guard in environment.guards:
        fact = environment.replace(guard.expr)
        # PyTorch looks for special cases of strides, and compares sizes that must be equal.
        if guard.expr in internal_guards and (fact.has(sympy.Ne) or fact.free_symbols != {symbol}):
            continue
        essence = (
            sympy.cancel(fact.lhs / fact.rhs)
            if isinstance(fact, sympy.Eq) and fact.rhs != 0
            else fact
        )
        if essence.has(symbol):
            raise ExportError(f"{_ANY_NUMBER}, B, but needs {fact.xreplace({symbol: ROWS})}")


def check_no_python_backward(outputs: Iterable[torch.Tensor]) -> None:
    """A trace holds the forward method of an autograd.Function, but not its backward."""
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
            f"a Program cannot hold the backward pass of {', '.join(sorted(names))}, which is "
            "written in Python; express the gradient with detach()"
        )
