"""Converts one Keras layer or operation to a job's layer kind and options, for `network`."""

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

# The keys are the names of Keras's classes, in lower case. Keras has no class for the two kinds
# that are left out.
_KINDS = {
    field.name.replace("_", ""): field
    for field in Layer.DESCRIPTOR.oneofs_by_name["kind"].fields
    if field.name not in ("reuse", "position_embedding")
}
_MERGING_OPERATIONS = ("add", "multiply", "concatenate")
# These options are ignored. They only choose an implementation or a seed, or are checked elsewhere.
_IGNORED_OPTIONS = {
    "name",
    "dtype",
    "trainable",
    "seed",
    "unroll",
    "synchronized",
    "renorm_momentum",
}
# Options with these suffixes are ignored too. The job starts from the variables' current values,
# and regularizers and constraints are read from the variables.
_READ_FROM_VARIABLES = ("_initializer", "_regularizer", "_constraint")


def describe(operation: keras.Operation, review: Review) -> tuple[str, Options] | None:
    """Returns the layer's kind and options, or refuses it and returns None if it is unsupported."""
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
    """Converts a layer's config to options of the descriptor `message`.

    `fixed` has the values that gradmesh requires for options where it differs from Keras's default.
    """
    config = config_of(layer, review)
    for option in config.keys() & {"activation", "recurrent_activation"}:
        config[option] = activation_of_option(option, getattr(layer, option), review)
    if isinstance(layer, keras.layers.MultiHeadAttention):
        _simplify_attention(config, review)
    # Keras's default mask_zero=False is dropped, because in a job an explicit `false` would also
    # stop masking the padding that gradmesh adds.
    if not config.get("mask_zero"):
        config.pop("mask_zero", None)
    defaults = defaults_of(stock_class(layer)) | {"data_format": "channels_last"} | fixed
    ignored = _IGNORED_OPTIONS | {name for name in config if name.endswith(_READ_FROM_VARIABLES)}
    options = translate(config, message, defaults, review, ignored)
    if not isinstance(layer, keras.Layer):
        return options

    # MultiHeadAttention passes its activity regularizer to its sublayers, and keeps it only in its
    # config.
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
