"""Traces PyTorch's recurrent layers and cells as calls of gradmesh.recurrent.

PyTorch's own operators would fix the sequence length in the trace. Ours runs one layer in one
direction, with Keras's weights and masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from gradmesh.torch_export.tracing.custom_operators import declare

# The weights of one layer and direction are the kernel, the recurrent kernel, any two biases and
# any projection.
type _Weights = Sequence[Tensor]


def _shapes(cell: str, x: Tensor, kernel: Tensor, recurrent_kernel: Tensor, *_: object) -> object:
    rows, length, units = x.shape[0], x.shape[1], recurrent_kernel.shape[0]
    states = [x.new_empty(rows, units) for _ in range(2 if cell == "lstm" else 1)]
    return [x.new_empty(rows, length, units), *states]


declare("recurrent", "Tensor[]", _shapes)


@dataclass(frozen=True)
class Stack:
    """Holds the arguments of torch.lstm and its relatives that follow the input."""

    initial: Tensor | Sequence[Tensor]
    weights: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool

    def run(self, kind: str, x: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Takes [B, T, in]. Returns the outputs, rows first, and then the final states.

        `kind` is the name of PyTorch's function. A step whose mask is false keeps the state.
        """
        directions = 2 if self.bidirectional else 1
        each = len(self.weights) // (self.layers * directions)
        initial = [self.initial] if isinstance(self.initial, Tensor) else self.initial
        finals = []
        for layer in range(self.layers):
            x = functional.dropout(x, self.dropout, self.train) if layer else x
            outputs = []
            for backward in range(directions):
                n = layer * directions + backward
                output, *final = _one_direction(
                    kind,
                    x.flip(1) if backward else x,
                    mask.flip(1) if backward and mask is not None else mask,
                    [state[n] for state in initial],
                    self.weights[n * each : (n + 1) * each],
                )
                outputs.append(output.flip(1) if backward else output)
                finals.append(final)
            x = torch.cat(outputs, 2)
        return [x, *(torch.stack(states) for states in zip(*finals, strict=True))]


def lstm_cell(x: Tensor, states: Sequence[Tensor], *weights: Tensor | None) -> tuple[Tensor, ...]:
    given = [each for each in weights if each is not None]
    return tuple(_one_direction("lstm", x.unsqueeze(1), None, list(states), given)[1:])


def gru_cell(x: Tensor, state: Tensor, *weights: Tensor | None) -> Tensor:
    given = [each for each in weights if each is not None]
    return _one_direction("gru", x.unsqueeze(1), None, [state], given)[1]


def _one_direction(
    kind: str, x: Tensor, mask: Tensor | None, states: list[Tensor], weights: _Weights
) -> list[Tensor]:
    if x.dtype == torch.float64:
        # The engine's recurrent kernels are for float32.
        states, weights = [each.float() for each in states], [each.float() for each in weights]
        return [y.double() for y in _one_direction(kind, x.float(), mask, states, weights)]
    if len(weights) % 2:
        return _projected_lstm(x, mask, states, weights)
    if kind == "gru":
        weights = [_update_gate_first(weight) for weight in weights]
    kernel, recurrent_kernel, *biases = weights
    cell = kind if kind in ("gru", "lstm") else "simple_rnn"
    activation = "relu" if kind == "rnn_relu" else "tanh"
    bias = None if not biases else torch.stack(biases) if kind == "gru" else biases[0] + biases[1]
    results: list[Tensor] = torch.ops.gradmesh.recurrent(
        cell, x, kernel.t(), recurrent_kernel.t(), bias, mask, states, activation, "sigmoid"
    )
    return results


def _update_gate_first(weight: Tensor) -> Tensor:
    reset, update, candidate = weight.chunk(3)
    return torch.cat([update, reset, candidate])


def _projected_lstm(
    x: Tensor, mask: Tensor | None, states: list[Tensor], weights: _Weights
) -> list[Tensor]:
    """Folds the projection into the recurrent kernel, and applies it to the outputs afterwards.

    The initial state is projected already, so it enters as an input of each row's first step.
    """
    (hidden, memory), (kernel, recurrent_kernel, *biases, projection) = states, weights
    real = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
    is_first = real & (real.cumsum(1) == 1)
    x = torch.cat([x, is_first.unsqueeze(2) * hidden.unsqueeze(1)], 2)
    weights = [torch.cat([kernel, recurrent_kernel], 1), recurrent_kernel @ projection, *biases]
    *hiddens, memory = _one_direction("lstm", x, mask, [torch.zeros_like(memory), memory], weights)
    return [*(functional.linear(each, projection) for each in hiddens), memory]
