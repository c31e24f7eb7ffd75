"""Traces Keras's affine transform of images, which its random rotations, zooms and shifts use.

Keras transforms one image at a time, and that loop would fix the batch size.
"""

from itertools import product
from typing import Any

import torch
from keras import ops
from keras.src import backend
from keras.src.backend.torch import image as backend_image
from torch import Tensor

from gradmesh.keras_export.patching import Patches


def substitute(patches: Patches) -> None:
    patches.while_tracing(backend_image, "affine_transform", _affine_transform)


def _affine_transform(
    images: Any,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Any:
    x, transform = ops.convert_to_tensor(images), ops.convert_to_tensor(transform)
    if x.ndim != 4 or transform.ndim != 2 or not x.is_floating_point():
        return NotImplemented
    is_last = backend.standardize_data_format(data_format) == "channels_last"
    x = x if is_last else x.movedim(1, -1)
    _, height, width, channels = x.shape
    row, column = torch.arange(height)[:, None].float(), torch.arange(width).float()
    a0, a1, a2, b0, b1, b2 = (transform[:, n, None, None] for n in range(6))
    vertical = _neighbours(b1 * row + b0 * column + b2, interpolation)
    horizontal = _neighbours(a1 * row + a0 * column + a2, interpolation)

    inside = backend_image._INDEX_FIXERS[fill_mode]
    pixels, result = x.flatten(1, 2), torch.zeros_like(x)
    for (i, i_weight), (j, j_weight) in product(vertical, horizontal):
        places = (inside(i, height) * width + inside(j, width)).flatten(1)
        values = pixels.gather(1, places[..., None].expand(-1, -1, channels)).reshape(x.shape)
        if fill_mode == "constant":
            exists = (i >= 0) & (i < height) & (j >= 0) & (j < width)
            values = values.where(exists[..., None], fill_value)
        result = result + (i_weight * j_weight)[..., None] * values
    return result if is_last else result.movedim(-1, 1)


def _neighbours(coordinate: Tensor, interpolation: str) -> list[tuple[Tensor, Tensor]]:
    """Returns the indices that are interpolated along one axis, each with its weight."""
    if interpolation == "nearest":
        return [(coordinate.round().long(), torch.ones_like(coordinate))]
    lower = coordinate.floor()
    return [(lower.long(), 1 - (coordinate - lower)), (lower.long() + 1, coordinate - lower)]
