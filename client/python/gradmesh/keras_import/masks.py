"""Propagates masks as gradmesh does, and refuses layers where Keras would differ.

`network` calls these functions for each layer.
"""

import keras

from gradmesh.keras_import.calls import Call
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.review import Review

CELLS = ("lstm", "gru", "simple_rnn")
RECURRENT = (*CELLS, "bidirectional")
_STEP_BY_STEP = (
    *("dense", "activation", "relu", "leaky_relu", "rescaling"),
    *("dropout", "spatial_dropout1d", "spatial_dropout2d", "gaussian_noise", "gaussian_dropout"),
    *("layer_normalization", "unit_normalization", "normalization"),
)
_ELEMENTWISE_MERGES = ("add", "subtract", "multiply", "average", "maximum", "minimum")


def gives_mask(call: Call, kind: str, options: Options, masked: list[bool]) -> bool:
    """Returns whether gradmesh masks the layer's output, given which of its inputs are masked."""
    if kind == "embedding":
        return bool(options.get("mask_zero"))
    if kind == "masking":
        return True
    if kind in RECURRENT:
        return masked[0] and bool(call.operation.return_sequences)
    if kind == "concatenate" and options.get("axis") not in (-1, call.outputs[0].ndim - 1):
        return any(masked)
    if kind in (*_ELEMENTWISE_MERGES, "concatenate"):
        return all(masked)
    return kind in (*_STEP_BY_STEP, "batch_normalization", "multi_head_attention") and masked[0]


def skips_masked_steps(kind: str) -> bool:
    """Returns whether the layer's unmasked outputs are independent of its masked time steps."""
    return kind in (*RECURRENT, "global_average_pooling1d", "multi_head_attention")


def review_masks(
    call: Call, kind: str, options: Options, masked: list[bool], each_step: bool, review: Review
) -> None:
    """Refuses a layer that Keras masks differently. `each_step` means inside TimeDistributed."""
    makes_mask = kind == "masking" or options.get("mask_zero")
    if each_step and (makes_mask or (any(masked) and kind not in _STEP_BY_STEP)):
        review.refuse("masks are not supported for this layer inside TimeDistributed")
    if not any(masked):
        return
    if not isinstance(call.operation, keras.Layer):
        if gives_mask(call, kind, options, masked):
            review.refuse("it drops the mask of its input, which gradmesh keeps; use a layer")
    elif isinstance(call.operation, keras.layers.Softmax):
        review.refuse('it applies the mask to the last axis; use Activation("softmax")')
    elif kind in RECURRENT and call.initial_state and call.arguments.get("mask") is None:
        review.refuse(
            "beside an initial_state, Keras ignores the mask of the input, but gradmesh skips "
            "the masked steps; pass mask=embedding.compute_mask(ids) to have Keras skip them too"
        )
