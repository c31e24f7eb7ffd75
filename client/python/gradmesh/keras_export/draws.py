"""Replaces the random functions of Keras's PyTorch back end during an export.

Keras seeds a generator for each draw from a variable that counts the draws. A Program has neither,
since gradmesh keys each draw by the job's seed, the step and the global position. The replacements
therefore draw with no generator, both in traces and in the eager runs that check them.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import torch
from keras.src.backend.torch import random as backend_random
from keras.src.backend.torch.core import get_device, to_torch_dtype
from torch import Tensor
from torch.nn import functional

from gradmesh.errors import ExportError
from gradmesh.keras_export.patching import Patches

type Shape = Sequence[Any]


def replace_draws(patches: Patches) -> None:
    for function in (normal, uniform, truncated_normal, randint, categorical, dropout, shuffle):
        patches.set(backend_random, function.__name__, function)
    patches.set(backend_random, "draw_seed", _refuse_other_distributions)


def normal(
    shape: Shape, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    _check(seed)
    return _scaled(torch.randn(tuple(shape), device=get_device()), stddev, mean, dtype)


def uniform(
    shape: Shape, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    _check(seed)
    return _scaled(torch.rand(tuple(shape), device=get_device()), maxval - minval, minval, dtype)


def truncated_normal(
    shape: Shape, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    """Inverts the normal distribution function, between two standard deviations on each side."""
    bound = math.erf(math.sqrt(2))
    draw = math.sqrt(2) * uniform(shape, -bound, bound, "float32", seed).erfinv()
    return _scaled(draw, stddev, mean, dtype)


def randint(
    shape: Shape, minval: int, maxval: int, dtype: Any = "int32", seed: Any = None
) -> Tensor:
    _check(seed)
    draw = torch.randint(minval, maxval, tuple(shape), device=get_device())
    return draw.to(to_torch_dtype(dtype))


def categorical(logits: Any, num_samples: int, dtype: Any = "int32", seed: Any = None) -> Tensor:
    _check(seed)
    probabilities = keras.ops.convert_to_tensor(logits).softmax(-1)
    return torch.multinomial(probabilities, num_samples, replacement=True).to(to_torch_dtype(dtype))


def shuffle(x: Any, axis: int = 0, seed: Any = None) -> Tensor:
    values: Tensor = keras.ops.convert_to_tensor(x)
    axis %= values.ndim
    order = uniform(values.shape[: axis + 1], seed=seed).argsort(axis)
    order = order.reshape(*order.shape, *[1] * (values.ndim - axis - 1))
    return values.gather(axis, order.expand(values.shape))


def dropout(
    inputs: Any,
    rate: float,
    noise_shape: Shape | None = None,
    seed: Any = None,
    training: bool = True,
) -> Tensor:
    """With `training=False`, traces a dropout that does nothing.

    The exporter matches that to the dropout of training, so that the two modes share one graph.
    """
    _check(seed)
    x: Tensor = keras.ops.convert_to_tensor(inputs)
    if rate in (0, 1):
        return torch.zeros_like(x) if rate and training else x
    if noise_shape is None:
        return functional.dropout(x, rate, training)
    shape = [x.shape[d] if size is None else size for d, size in enumerate(noise_shape)]
    return x * functional.dropout(x.new_ones(shape), rate, training)


def _scaled(draw: Tensor, scale: Any, offset: Any, dtype: Any) -> Tensor:
    result: Tensor = draw * scale + offset
    return result.to(to_torch_dtype(dtype))


def _check(seed: Any) -> None:
    if seed is not None and not isinstance(seed, keras.random.SeedGenerator):
        raise ExportError(
            "it draws with a fixed seed, so Keras repeats the same numbers in every step, and "
            "gradmesh would not; pass a keras.random.SeedGenerator, or keep the numbers in a weight"
        )


def _refuse_other_distributions(seed: Any) -> None:
    raise ExportError(
        "of keras.random, gradmesh has normal, truncated_normal, uniform, randint, categorical, "
        "dropout and shuffle; feed other random numbers as an input"
    )
