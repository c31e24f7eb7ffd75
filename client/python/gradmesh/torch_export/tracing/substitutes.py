"""Replaces, during tracing, the torch functions that gradmesh computes in another form."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from math import log, pi
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import decompose
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradmesh.errors import ExportError
from gradmesh.torch_export.tracing import bags, expert_loops, recurrent, size_arguments
from gradmesh.torch_export.tracing.assumptions import AssumptionRecorder
from gradmesh.torch_export.tracing.autograd_functions import register_hook
from gradmesh.torch_export.tracing.decompositions import Decompositions
from gradmesh.torch_export.tracing.experts import grouped_mm
from gradmesh.torch_export.tracing.normalization import counter_as_float
from gradmesh.torch_export.tracing.open_sizes import reshape_by_rows, truncate
from gradmesh.torch_export.tracing.packed import PackedSequences


class Substitutes(TorchFunctionMode):
    """A call with no substitute is traced as it is, or as `decompositions` has it."""

    def __init__(self, rows: Any, recorder: AssumptionRecorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._decompositions = Decompositions(rows, recorder)
        self._packed = PackedSequences(rows)
        self._hooks = ExitStack()
        reshape = partial(reshape_by_rows, rows)
        self._substitutes = _BY_FUNCTION | dict.fromkeys((Tensor.view, Tensor.reshape), reshape)
        self._substitutes |= {torch.reshape: reshape, Tensor.__getitem__: truncate}
        self._substitutes |= size_arguments.substitutes(rows)

    def __enter__(self) -> Self:
        self._hooks.enter_context(decompose(self._decompositions))
        self._hooks.enter_context(self._packed.patches())
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._hooks.close()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # A Program has no comparisons of sizes, so one that is passed on counts as a branch.
        args = [_decided(item) for item in args]
        kwargs = {name: _decided(item) for name, item in (kwargs or {}).items()}
        with self._recorder.inside(func):
            return self._packed.call(func, args, kwargs, partial(self._call, func))

    def _call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        substitute = self._substitutes.get(func)
        result = substitute(*args, **kwargs) if substitute else None
        return func(*args, **kwargs) if result is None else result


def _decided(argument: object) -> object:
    """Also reads a bound of a slice that is a tensor, for which PyTorch would want a constant."""
    if type(argument) is tuple:
        return tuple(map(_decided, argument))
    if isinstance(argument, slice):
        bounds = argument.start, argument.stop, argument.step
        return slice(*(each.item() if isinstance(each, Tensor) else each for each in bounds))
    return bool(argument) if isinstance(argument, torch.SymBool) else argument


def _gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    """PyTorch's version clamps `var` in a write that autograd does not see."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var if var.ndim == input.ndim else var.unsqueeze(-1)
    # PyTorch rejects a negative variance. Here it stays negative, which makes the loss NaN.
    var = torch.where((var >= 0) & (var < eps), var - var.detach() + eps, var)
    losses = (var.log() + (input - target).square() / var + full * log(2 * pi)) / 2
    return losses if reduction == "none" else getattr(losses, reduction)()


def _divided_sizes(input: Any, other: Any, rounding_mode: str | None = None, **_: object) -> Any:
    """Keeps a quotient of sizes symbolic, which as a tensor's contents it would not be."""
    are_sizes = all(isinstance(each, int | torch.SymInt) for each in (input, other))
    is_dynamic = any(isinstance(each, torch.SymInt) for each in (input, other))
    return input // other if are_sizes and is_dynamic and rounding_mode else None


_DATA: Any = Tensor.data


def _assign_data(x: Tensor, new: Tensor) -> Tensor:
    """Serves the moving averages of codebooks and of teachers, which are written this way."""
    if x.requires_grad or (x.dtype, x.shape) != (new.dtype, new.shape):
        raise ExportError(
            "an assignment to `data` must keep the shape and the type, and its tensor must have "
            "`requires_grad=False`; for a straight-through estimator, use `x + (new - x).detach()`"
        )
    return x.copy_(new.detach())


def _refuse_autograd(*_: object, **__: object) -> None:
    raise ExportError(
        "a Program cannot call autograd in `forward`, as a gradient penalty does; write that "
        "derivative with tensor operations, or take a finite difference"
    )


_BY_FUNCTION: dict[object, Callable[..., Any]] = {
    torch.lstm_cell: recurrent.lstm_cell,
    torch.gru_cell: recurrent.gru_cell,
    functional.embedding: bags.embedding,
    functional.embedding_bag: bags.embedding_bag,
    functional.gaussian_nll_loss: _gaussian_nll_loss,
    torch.div: _divided_sizes,
    Tensor.__float__: counter_as_float,
    Tensor.register_hook: register_hook,
    torch._grouped_mm: grouped_mm,
    **expert_loops.SUBSTITUTES,
    _DATA.__get__: lambda x: x.detach(),
    _DATA.__set__: _assign_data,
    **dict.fromkeys((torch.autograd.grad, torch.autograd.backward), _refuse_autograd),
    Tensor.backward: _refuse_autograd,
}
