"""Decomposes the forms of batch and instance normalization that gradmesh.batch_norm lacks.

Their statistics become ordinary means over the rows, which the engine takes over the global batch.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from gradmesh.torch_export.tracing.callers import calling_frames


def counter_as_float(x: Tensor) -> float | None:
    """Stands in for float(x) if `x` counts the batches of a batch norm with `momentum=None`.

    The layer then passes a momentum of NaN, by which `batch_norm` knows to read the counter.
    """
    return math.nan if x is _counter_of_caller() else None


def _counter_of_caller() -> Tensor | None:
    for frame in calling_frames():
        if frame.f_code.co_name == "forward":
            layer = frame.f_locals.get("self")
            return layer.num_batches_tracked if isinstance(layer, _BatchNorm) else None
    return None


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: object,
) -> Any:
    counter = _counter_of_caller() if math.isnan(momentum) else None
    if not training or (running_mean is not None and counter is None):
        return NotImplemented
    dims, per_channel = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    mean = x.mean(dims)
    centered = x - mean.reshape(per_channel)
    variance = centered.square().mean(dims)
    if counter is not None:
        _update(running_mean, mean, 1 / counter)
        _update(running_var, _unbiased(variance, x.numel() // x.shape[1]), 1 / counter)
    scale = (variance + eps).rsqrt()
    y = centered * (scale if weight is None else scale * weight).reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)


def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    *_: object,
) -> Tensor:
    if not use_input_stats:
        return torch.batch_norm(x, weight, bias, running_mean, running_var, False, 0, eps, False)
    if running_mean is not None:
        variance, mean = torch.var_mean(x.detach().flatten(2), 2)
        _update(running_mean, mean.mean(0), momentum)
        _update(running_var, variance.mean(0), momentum)
    return torch.group_norm(x, x.shape[1], weight, bias, eps)


def _unbiased(variance: Tensor, count: int) -> Tensor:
    return variance * count / (count - 1)


def _update(running: Tensor | None, newest: Tensor, share: Tensor | float) -> None:
    if running is not None:
        running.copy_(running + (newest.detach() - running) * share)
