"""Turns one Keras layer or operation into a kind of layer and its options."""

from typing import Any

import keras

from gradmesh.keras_import.activations import (
    activation_of_operation,
    activation_of_option,
    is_activation,
)
from gradmesh.keras_import.options import (
    Options,
    config_of,
    defaults_of,
    refuse_overrides,
    stock_class,
    translate,
)
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.variables import penalty, review_variables
from gradmesh.v1.layers_pb2 import Layer

# By the name of Keras's class, in lower case. Keras has no position embedding.
_KINDS = {
    field.name.replace("_", ""): field
    for field in Layer.DESCRIPTOR.oneofs_by_name["kind"].fields
    if field.name not in ("reuse", "position_embedding")
}
_MERGING_OPERATIONS = ("add", "multiply", "concatenate")
# These choose a way to compute, or random numbers, or are reviewed with the whole model.
_HARMLESS = {"name", "dtype", "trainable", "seed", "unroll", "synchronized", "renorm_momentum"}
# The job starts from the variables' values, and their penalties and constraints are read there.
_SETTLED_BY_VARIABLES = ("_initializer", "_regularizer", "_constraint")


def describe(operation: keras.Operation, review: Review) -> tuple[str, Options] | None:
    """Returns None if gradmesh has no such kind."""
    field = _KINDS.get(stock_class(operation).__name__.lower())
    is_layer = isinstance(operation, keras.Layer)
    if is_activation(operation):
        refuse_overrides(operation, review)
        refuse_activity_penalty(operation, review)
        return "activation", {"activation": activation_of_operation(operation, review)}
    if field is None or not (is_layer or field.name in _MERGING_OPERATIONS):
        review.refuse(f"gradmesh has no such {'layer' if is_layer else 'operation'}")
        return None
    refuse_overrides(operation, review)
    if field.name == "bidirectional":
        return field.name, _bidirectional(operation, field.message_type, review)
    return field.name, _options(operation, field.message_type, review)


def refuse_activity_penalty(layer: keras.Operation, review: Review) -> None:
    penalty("activity_regularizer", getattr(layer, "activity_regularizer", None), None, review)


def _options(layer: keras.Operation, message: Any, review: Review, **fixed: Any) -> Options:
    """`fixed` has the values that gradmesh builds in, where they are not Keras's defaults."""
    config = config_of(layer, review)
    for option in config.keys() & {"activation", "recurrent_activation"}:
        config[option] = activation_of_option(option, getattr(layer, option), review)
    if isinstance(layer, keras.layers.MultiHeadAttention):
        _simplify_attention(config, review)
    # Keras's default says nothing about the padding that gradmesh adds, but a job's `false` does.
    if not config.get("mask_zero"):
        config.pop("mask_zero", None)
    defaults = defaults_of(stock_class(layer)) | {"data_format": "channels_last"} | fixed
    harmless = _HARMLESS | {name for name in config if name.endswith(_SETTLED_BY_VARIABLES)}
    options = translate(config, message, defaults, review, harmless)
    if not isinstance(layer, keras.Layer):
        return options

    # Attention hands its own to the layers inside it, and has it only in its config.
    activity = layer.activity_regularizer or config.get("activity_regularizer")
    if factors := penalty("activity_regularizer", activity, message, review):
        options["activity_regularizer"] = factors
    return options | review_variables(layer, message, review)


def _simplify_attention(config: Options, review: Review) -> None:
    if keras.tree.flatten(config.get("attention_axes")) in ([1], [-2]):
        del config["attention_axes"]
    shape = keras.tree.flatten(config.get("output_shape"))
    if len(shape) > 1:
        review.refuse(f"output_shape={shape} is not supported; give one size")
    config["output_shape"] = shape[0]


def _bidirectional(layer: keras.layers.Bidirectional, message: Any, review: Review) -> Options:
    refuse_activity_penalty(layer, review)
    options = translate({"merge_mode": layer.merge_mode}, message, {}, review)
    sides = [layer.forward_layer, layer.backward_layer]
    cells = {stock_class(side).__name__.lower() for side in sides}
    if cells not in ({"lstm"}, {"gru"}):
        found = " and ".join(type(side).__name__ for side in sides)
        review.refuse(f"it needs two LSTMs or two GRUs, but has {found}")
        return options
    [cell] = cells
    for side in sides:
        refuse_overrides(side, review)
    inner = message.fields_by_name[cell].message_type
    forward, backward = (
        _options(side, inner, review, zero_output_for_mask=layer.return_sequences) for side in sides
    )
    if forward.get("go_backwards"):
        review.refuse("go_backwards=True is not supported on its forward layer")
    differing = {name for name in forward | backward if forward.get(name) != backward.get(name)}
    if names := sorted(differing - {"go_backwards", "unit_forget_bias"}):
        review.refuse(f"its backward_layer differs from the forward one in {', '.join(names)}")
    return options | {cell: forward}
