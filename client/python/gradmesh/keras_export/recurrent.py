"""Traces Keras's recurrent layers, for `layers`.

An LSTM, a GRU or a SimpleRNN becomes one operator, which takes any length. Any other cell is
unrolled for the example's length.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from keras import activations, layers, ops, tree
from keras.src import backend
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell
from torch import Tensor

from gradmesh.keras_export import draws
from gradmesh.keras_export.patching import Patches
from gradmesh.keras_export.sizes import pinned
from gradmesh.torch_export.tracing.custom_operators import declare

_CELLS = {layers.LSTMCell: "lstm", layers.GRUCell: "gru", layers.SimpleRNNCell: "simple_rnn"}
_ACTIVATIONS = {
    getattr(activations, name): name
    for name in ("tanh", "sigmoid", "hard_sigmoid", "relu", "linear")
}


# Dropout changes no shape.
declare(
    "recurrent_with_dropout", "Tensor[]", lambda *given: torch.ops.gradmesh.recurrent(*given[:9])
)


def substitute(patches: Patches) -> None:
    for kind in (layers.LSTM, layers.GRU, layers.RNN):
        patches.while_tracing(kind, "inner_loop", _fused)
    patches.while_tracing(backend, "rnn", _unrolled)
    # Without their fused kernels, Keras's layers fall back to the loops above.
    for kernel in ("lstm", "gru", "bidirectional_lstm", "bidirectional_gru"):
        patches.while_tracing(backend, kernel, _decline)
    create_mask = DropoutRNNCell._create_dropout_mask

    def create_in_training(cell: Any, step_input: Tensor, rate: float) -> Any:
        """Keras draws these masks in evaluation too, where it does not use them."""
        return create_mask(cell, step_input, rate * backend.get_stateless_scope().is_training)

    patches.set(DropoutRNNCell, "_create_dropout_mask", create_in_training)


def _decline(*args: object, **kwargs: object) -> None:
    raise NotImplementedError


def _fused(
    layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    cell = layer.cell
    functions = (
        [cell.activation, getattr(cell, "recurrent_activation", activations.sigmoid)]
        if type(cell) in _CELLS
        else []
    )
    if not functions or not set(functions) <= _ACTIVATIONS.keys():
        return NotImplemented
    kernel, recurrent_kernel = map(ops.convert_to_tensor, (cell.kernel, cell.recurrent_kernel))
    x, mask = pinned(sequences, -1, kernel.shape[0]).to(kernel.dtype), _step_mask(mask)
    if layer.go_backwards:
        x, mask = x.flip(1), None if mask is None else mask.flip(1)

    # All time steps of a row share their masks of dropout. With recurrent dropout, each gate has
    # its own.
    def factors(width: int, rate: float) -> Tensor:
        ones = x.new_ones(x.shape[0], kernel.shape[1] // cell.units, width)
        return draws.dropout(ones, rate, training=bool(training))

    operator, dropouts = torch.ops.gradmesh.recurrent, []
    if cell.recurrent_dropout:
        operator = torch.ops.gradmesh.recurrent_with_dropout
        dropouts.append(factors(kernel.shape[0], cell.dropout) if cell.dropout else None)
        dropouts.append(factors(cell.units, cell.recurrent_dropout))
    else:
        x = draws.dropout(x, cell.dropout, (None, 1, None), training=bool(training))
    outputs, *states = operator(
        _CELLS[type(cell)] if getattr(cell, "reset_after", True) else "gru_reset_before",
        x,
        kernel,
        recurrent_kernel,
        None if cell.bias is None else ops.convert_to_tensor(cell.bias),
        mask,
        tree.flatten(initial_state),
        *(_ACTIVATIONS[function] for function in functions),
        *dropouts,
    )
    if mask is not None and layer.zero_output_for_mask:
        outputs = _where(mask, outputs, torch.zeros_like(outputs))
    return outputs[:, -1], outputs, states


def _unrolled(
    step: Callable[[Any, Any], tuple[Any, Any]],
    inputs: Any,
    states: Sequence[Any],
    go_backwards: bool = False,
    mask: Any = None,
    zero_output_for_mask: bool = False,
    **others: Any,
) -> Any:
    """Replaces Keras's loop, which iterates over the rows and so would fix the batch size."""
    if others.get("constants") or others.get("time_major"):
        return NotImplemented
    mask = _step_mask(mask)
    times = range(tree.flatten(inputs)[0].shape[1])
    outputs: list[Any] = []
    for time in reversed(times) if go_backwards else times:
        output, new = step(tree.map_structure(lambda x, t=time: x[:, t], inputs), tuple(states))
        new = tree.flatten(new)
        if mask is not None:
            repeats = outputs and not zero_output_for_mask
            last = outputs[-1] if repeats else tree.map_structure(torch.zeros_like, output)
            output = tree.map_structure(lambda a, b, t=time: _where(mask[:, t], a, b), output, last)
            pairs = zip(new, tree.flatten(states), strict=True)
            new = [_where(mask[:, time], *pair) for pair in pairs]
        states = tree.pack_sequence_as(states, new)
        outputs.append(output)
    return outputs[-1], tree.map_structure(lambda *each: torch.stack(each, 1), *outputs), states


def _step_mask(mask: Any) -> Tensor | None:
    first: Tensor | None = tree.flatten(mask)[0]
    return None if first is None else first.bool().flatten(1)


def _where(mask: Tensor, real: Tensor, masked: Tensor) -> Tensor:
    return torch.where(mask.reshape(*mask.shape, *[1] * (real.ndim - mask.ndim)), real, masked)
