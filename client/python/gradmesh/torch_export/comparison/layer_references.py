"""Computes gradmesh's recurrent and batch-norm operators in plain PyTorch, for `evaluator`.

The arguments are those of proto/operators.txtpb, and the weights have Keras's layouts.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "hard_sigmoid": functional.hardsigmoid,
    "relu": torch.relu,
    "linear": lambda x: x,
}


def recurrent(
    cell: str,
    x: Tensor,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    states: list[Tensor],
    activation: str,
    recurrent_activation: str,
    input_factors: Tensor | None = None,
    state_factors: Tensor | None = None,
) -> list[Tensor]:
    """Returns the outputs of all steps, and then the final states."""
    activate, gate = _ACTIVATIONS[activation], _ACTIVATIONS[recurrent_activation]
    count = kernel.shape[1] // recurrent_kernel.shape[0]
    zeros = kernel.new_zeros(kernel.shape[1])
    biases = (zeros, zeros) if bias is None else bias if bias.ndim == 2 else (bias, zeros)
    kernels, recurrent_kernels = kernel.chunk(count, 1), recurrent_kernel.chunk(count, 1)
    input_biases, recurrent_biases = (each.chunk(count) for each in biases)
    inputs = [
        (x if input_factors is None else x * input_factors[:, n, None]) @ kernels[n] + each
        for n, each in enumerate(input_biases)
    ]

    def recur(n: int, state: Tensor) -> Tensor:
        kept = state if state_factors is None else state * state_factors[:, n]
        return kept @ recurrent_kernels[n] + recurrent_biases[n]

    def step(given: list[Tensor], hidden: Tensor, memory: Tensor) -> list[Tensor]:
        if cell == "simple_rnn":
            return [activate(given[0] + recur(0, hidden))]
        first, second = (gate(given[n] + recur(n, hidden)) for n in range(2))
        if cell == "lstm":
            memory = second * memory + first * activate(given[2] + recur(2, hidden))
            return [gate(given[3] + recur(3, hidden)) * activate(memory), memory]
        past = second * recur(2, hidden) if cell == "gru" else recur(2, second * hidden)
        return [activate(given[2] + past).lerp(hidden, first)]

    outputs = [torch.zeros_like(states[0])]
    for t in range(x.shape[1]):
        new = step([each[:, t] for each in inputs], states[0], states[-1])
        new.append(new[0])
        if mask is not None:
            pairs = zip(new, [*states, outputs[-1]], strict=True)
            new = [now.where(mask[:, t, None], before) for now, before in pairs]
        outputs.append(new.pop())
        states = new
    return [torch.stack(outputs[1:], 1), *states]


def batch_norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    moving_mean: Tensor,
    moving_variance: Tensor,
    mask: Tensor | None,
    axis: int,
    momentum: float,
    epsilon: float,
    frozen: bool,
    unbiased: bool,
) -> Tensor:
    """Unless it is `frozen`, uses the batch's statistics and updates the moving ones in place."""
    if mask is None and unbiased and axis == 1:
        # PyTorch's own kernel rounds as the module does, which matters in a deep network.
        statistics = moving_mean, moving_variance
        return torch.batch_norm(
            x, gamma, beta, *statistics, not frozen, 1 - momentum, epsilon, False
        )
    x = x.movedim(axis, -1)
    mean, variance = moving_mean, moving_variance
    if not frozen:
        samples = x.reshape(-1, x.shape[-1])
        counted = samples.new_ones(len(samples), 1) if mask is None else mask.reshape(-1, 1)
        count = counted.sum().clamp_min(1)
        mean = (samples * counted).sum(0) / count
        variance = ((samples - mean).square() * counted).sum(0) / count
        correction = count / (count - 1).clamp_min(1) if unbiased else 1
        moving_mean.lerp_(mean.to(moving_mean.dtype), 1 - momentum)
        moving_variance.lerp_((variance * correction).to(moving_variance.dtype), 1 - momentum)
    y = (x - mean) * (variance + epsilon).rsqrt()
    y = y if gamma is None else y * gamma
    return (y if beta is None else y + beta).movedim(-1, axis)
