"""Tracks whether each tensor holds logits or probabilities, so `losses` can set `from_logits`."""

from collections.abc import Iterable
from enum import IntEnum

from gradmesh.keras_import.options import Options


class Content(IntEnum):
    """The meaning of a tensor's values. Layers that move or merge inputs keep the greatest."""

    UNKNOWN = 0
    # The values are probabilities, or positive weights that a categorical cross-entropy normalizes.
    POSITIVE = 1
    LOGITS = 2


_POSITIVE_ACTIVATIONS = ("sigmoid", "hard_sigmoid", "softmax", "softplus", "exponential")
_AFFINE_KINDS = (
    *("dense", "conv1d", "conv2d", "embedding", "multi_head_attention"),
    *("batch_normalization", "layer_normalization"),
)
# The results of these functions are raw scores if an operand is.
_LINEAR_FUNCTIONS = (
    *("add", "subtract", "multiply", "divide", "negative", "stop_gradient", "where"),
    *("sum", "mean", "max", "min"),
)


def content_of(kind: str, options: Options, inputs: Iterable[Content]) -> Content:
    if kind == "operation" and options["function"] not in _LINEAR_FUNCTIONS:
        # Any other function may be the model's own way to make probabilities, as Keras assumes.
        return Content.LOGITS if options["function"] == "log" else Content.POSITIVE
    if kind in ("relu", "leaky_relu", "unit_normalization"):
        return Content.UNKNOWN
    activation = options.get("activation", "linear")
    if activation in _POSITIVE_ACTIVATIONS:
        return Content.POSITIVE
    if activation == "log_softmax" or (activation == "linear" and kind in _AFFINE_KINDS):
        return Content.LOGITS
    if activation != "linear" or kind == "bidirectional" or options.get("normalize"):
        return Content.UNKNOWN
    return max(inputs)


def needs_logits(loss_kind: str, output: Content) -> bool:
    """Returns whether a cross-entropy could not learn if it read the output as probabilities.

    A binary cross-entropy clips each value separately, so it can also learn from a cosine or a
    ReLU.
    """
    if loss_kind == "binary_crossentropy":
        return output is Content.LOGITS
    return output is not Content.POSITIVE
