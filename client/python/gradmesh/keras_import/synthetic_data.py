"""Generates the weights, inputs and labels on which `comparison` runs a job and Keras."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from gradmesh.keras_import.losses import SPARSE
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.variables import ADAPTED

type Array = NDArray[np.generic]
type Floats = NDArray[np.float32]

# Ids stay below this bound, so that only the first rows of a large embedding table are needed.
EMBEDDING_ROWS = 1000
# On most back ends Keras clips probabilities near 0 and 1, whereas gradmesh uses the logits. Losses
# with a probability closer to those ends than this are left out.
_LEAST_PROBABILITY = 1e-4


def varied_weights(weights: Mapping[str, Floats], random: np.random.Generator) -> dict[str, Floats]:
    """Truncates embedding tables, and adds noise to constant weights such as a new bias.

    Constant weights would hide differences.
    """
    varied = {}
    for name, whole in weights.items():
        value = whole[:EMBEDDING_ROWS] if name.endswith("/embeddings") else whole
        if value.min() == value.max() and not is_adapted(name):
            noise = random.normal(0, 0.1 / math.sqrt(math.prod(value.shape[:-1])), value.shape)
            value = (value + noise).astype(np.float32)
        varied[name] = value
    return varied


def is_adapted(name: str) -> bool:
    """Returns whether a variable is a Normalization's, whose copy in Keras cannot be varied."""
    return name.rpartition("/")[2] in ADAPTED


def inputs_for(
    network: Network, rows: int, length: int, positive: bool, random: np.random.Generator
) -> dict[str, Array]:
    """Returns a random batch. An input's first dynamic axis has `length`, and any others 16.

    With `positive`, the numbers suit a model that takes their logarithms or divides by them.
    """
    inputs: dict[str, Array] = {}
    for name, tensor in network.inputs.items():
        shape = [rows, *(size or (16 if d else length) for d, size in enumerate(tensor.shape[1:]))]
        if name in network.id_counts:
            inputs[name] = _ids(shape, min(network.id_counts[name], EMBEDDING_ROWS), random)
        elif "float" in tensor.dtype:
            # Multiples of 1/16 are exact in every floating-point type that an input may have.
            inputs[name] = random.integers(1 if positive else -32, 33, shape) / 16
        else:
            inputs[name] = random.integers(2, size=shape) + positive
        if name in network.mask_values and len(shape) > 2:
            is_masked = _ids(shape[:-1], 2, random)[..., None] == 0
            inputs[name] = np.where(is_masked, network.mask_values[name], inputs[name])
    return inputs


def _ids(shape: list[int], count: int, random: np.random.Generator) -> Array:
    """Returns ids with 0 at the start, inside and at the end of sequences, but never only 0."""
    is_zero = random.random(shape) < 0.3
    if len(shape) > 1:
        is_zero[0, ..., -2:] = is_zero[-1, ..., :2] = True
        is_zero[..., shape[-1] // 2] = False
    return np.where(is_zero, 0, random.integers(count - 1 or 1, size=shape) + (count > 1))


def labels_for(
    loss: Options, output: Floats, training: bool, random: np.random.Generator
) -> tuple[Array, Floats]:
    """Returns labels and sample weights. A loss that Keras would clip gets the weight 0."""
    [kind] = loss["loss"]
    shape, width = output.shape[:-1], output.shape[-1]
    # Keras counts ignored labels in its metrics, so only training batches contain them.
    ignored = loss.get("ignore_class")
    classes = random.choice([c for c in range(width) if c != ignored], shape)
    labels: Array
    if kind == SPARSE:
        labels, margins = classes, np.take_along_axis(output, classes[..., None], -1)
        if training and ignored is not None:
            labels = np.where(random.random(shape) < 0.3, ignored, classes)
    elif kind == "categorical_crossentropy":
        labels, margins = (classes[..., None] == np.arange(width)).astype(np.float32), output
    elif kind == "binary_crossentropy":
        labels, margins = random.integers(2, size=output.shape), np.minimum(output, 1 - output)
    else:
        labels, margins = random.integers(-32, 33, output.shape) / 16, np.ones_like(output)
    weights = random.integers(1, 5, shape) / 2
    if not loss.get("from_logits"):
        weights *= margins.min(-1) >= _LEAST_PROBABILITY
    return labels, weights.astype(np.float32)
