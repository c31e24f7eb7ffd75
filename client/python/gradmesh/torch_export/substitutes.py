"""Replaces, during tracing, the torch functions that gradmesh computes in another form."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradmesh.errors import ExportError
from gradmesh.torch_export.assumptions import AssumptionRecorder
from gradmesh.torch_export.open_sizes import reshape_by_rows, truncate
from gradmesh.torch_export.registry import DEFINITIONS


class Substitutes(TorchFunctionMode):
    """A call with no substitute is traced as it is, and then named as not allowed."""

    def __init__(self, rows: Any, recorder: AssumptionRecorder) -> None:
        super().__init__()
        self._recorder = recorder
        reshape = partial(reshape_by_rows, rows)
        self._substitutes = _BY_FUNCTION | dict.fromkeys((Tensor.view, Tensor.reshape), reshape)
        self._substitutes |= {torch.reshape: reshape, Tensor.__getitem__: truncate}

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


# PyTorch's own recurrent operators would fix the sequence length in the trace. This custom operator
# stands in for them, and needs only a shape function.
_LIBRARY = torch.library.Library("gradmesh", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    f"recurrent({', '.join(DEFINITIONS['gradmesh.recurrent'].arguments)}) -> Tensor[]"
)


def _recurrent_shapes(
    cell: str, x: Tensor, kernel: Tensor, recurrent_kernel: Tensor, *_: object
) -> list[Tensor]:
    rows, length, units = x.shape[0], x.shape[1], recurrent_kernel.shape[0]
    states = [x.new_empty(rows, units) for _ in range(2 if cell == "lstm" else 1)]
    return [x.new_empty(rows, length, units), *states]


torch.library.register_fake("gradmesh::recurrent", _recurrent_shapes, lib=_LIBRARY)


def _recur(x: Tensor, states: list[Tensor], weights: Sequence[Tensor | None]) -> list[Tensor]:
    """One layer in one direction, rows first. Returns the outputs and then the final states."""
    if x.dtype == torch.float64:
        # The engine's recurrent kernels are for float32.
        narrow = [None if weight is None else weight.float() for weight in weights]
        return [y.double() for y in _recur(x.float(), [each.float() for each in states], narrow)]
    is_lstm = len(states) == 2
    kernel, recurrent_kernel, *biases = (
        weight if is_lstm else _update_gate_first(weight)
        for weight in weights
        if weight is not None
    )
    bias = None if not biases else biases[0] + biases[1] if is_lstm else torch.stack(biases)
    cell = "lstm" if is_lstm else "gru"
    results: list[Tensor] = torch.ops.gradmesh.recurrent(
        cell, x, kernel.t(), recurrent_kernel.t(), bias, None, states, "tanh", "sigmoid"
    )
    return results


def _update_gate_first(weight: Tensor) -> Tensor:
    reset, update, candidate = weight.chunk(3)
    return torch.cat([update, reset, candidate])


def _recurrent_layers(
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...] | None:
    directions, each = 2 if bidirectional else 1, 4 if has_biases else 2
    is_packed = not isinstance(has_biases, bool)
    if is_packed or len(weights) != layers * directions * each:
        return None
    initial = [initial] if isinstance(initial, Tensor) else initial
    x = x if batch_first else x.transpose(0, 1)
    finals = []
    for layer in range(layers):
        x = functional.dropout(x, dropout, train) if layer else x
        outputs = []
        for backward in range(directions):
            n = layer * directions + backward
            output, *final = _recur(
                x.flip(1) if backward else x,
                [state[n] for state in initial],
                weights[n * each : (n + 1) * each],
            )
            outputs.append(output.flip(1) if backward else output)
            finals.append(final)
        x = torch.cat(outputs, 2)
    stacked = [torch.stack(states) for states in zip(*finals, strict=True)]
    return x if batch_first else x.transpose(0, 1), *stacked


def _lstm_cell(x: Tensor, states: Sequence[Tensor], *weights: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(_recur(x.unsqueeze(1), list(states), weights)[1:])


def _gru_cell(x: Tensor, state: Tensor, *weights: Tensor | None) -> Tensor:
    return _recur(x.unsqueeze(1), [state], weights)[1]


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | None:
    if input.dim() != 2 or offsets is not None:
        return None
    vectors = functional.embedding(
        input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq
    )
    if per_sample_weights is not None:
        vectors = vectors * per_sample_weights.unsqueeze(2)
    if padding_idx is None:
        return vectors.max(1).values if mode == "max" else getattr(vectors, mode)(1)
    is_padding = (input == padding_idx % weight.shape[0]).unsqueeze(2)
    if mode == "max":
        largest = vectors.masked_fill(is_padding, -torch.inf).max(1).values
        return largest.masked_fill(is_padding.all(1), 0)
    total = vectors.masked_fill(is_padding, 0).sum(1)
    return total if mode == "sum" else total / is_padding.logical_not().sum(1).clamp_min(1)


_DATA: Any = Tensor.data


def _refusal(what: str) -> Callable[..., None]:
    def refuse(*args: object, **kwargs: object) -> None:
        raise ExportError(f"a Program cannot hold {what}")

    return refuse


_BY_FUNCTION: dict[object, Callable[..., Any]] = {
    torch.lstm: _recurrent_layers,
    torch.gru: _recurrent_layers,
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    functional.embedding_bag: _embedding_bag,
    torch._pack_padded_sequence: _refusal("a packed sequence"),
    Tensor.register_hook: _refusal("a hook on a gradient"),
    _DATA.__get__: lambda x: x.detach(),
    _DATA.__set__: _refusal("an assignment to `data`; use copy_()"),
}
