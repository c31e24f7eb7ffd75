"""Refuses layers whose inputs have shapes on which gradmesh and Keras differ, for `network`."""

import keras

from gradmesh.keras_import.calls import Call
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.review import Review


def review_shapes(call: Call, kind: str, options: Options, each_step: bool, review: Review) -> None:
    """Refuses a layer whose shapes do not suit it. `each_step` means inside TimeDistributed."""
    ranks = {tensor.ndim for tensor in call.inputs}
    merges = kind != "multi_head_attention" and len(call.inputs) > 1
    if each_step and (
        merges or kind == "batch_normalization" or len(call.outputs) > 1 or call.initial_state
    ):
        review.refuse("it is not supported inside TimeDistributed")
    if not isinstance(call.operation, keras.Layer) and len(ranks) > 1:
        review.refuse("its inputs must have the same number of dimensions")
    if kind == "multi_head_attention" and ranks != {3} and not each_step:
        review.refuse("its inputs must have the shape [rows, steps, features]")
    if options.get("activation") == "softmax" and call.outputs[0].shape[-1] == 1:
        review.refuse("a softmax over one unit is always 1, so nothing can be learnt; use sigmoid")
    if options.get("output_mode") in ("multi_hot", "count") and ranks == {1}:
        review.refuse("Keras would merge the rows of the batch; give its input a second axis")
    if kind.startswith("average_pooling") and _repeats_edge(call, options):
        review.refuse(
            "on PyTorch, Keras repeats the edge as uneven padding, and gradmesh leaves it out; "
            'use padding="valid", or another back end'
        )


def _repeats_edge(call: Call, options: Options) -> bool:
    """Returns whether Keras's average pooling pads by repeating the edge, with any effect."""
    if options.get("padding") != "same" or keras.backend.backend() != "torch":
        return False
    windows, strides = call.operation.pool_size, call.operation.strides
    sizes = call.inputs[0].shape[-1 - len(windows) : -1]
    paddings = [
        (window, max(0, window - 1 - (length - 1) % stride))
        for size, window, stride in zip(sizes, windows, strides, strict=True)
        for length in ([size] if size else range(stride))
    ]
    is_uneven = any(padding % 2 for _, padding in paddings)
    return is_uneven and any(window > 2 and padding for window, padding in paddings)
