"""Converts one Keras layer or operation to a job's layer kind and options, for `network`."""

from typing import Any

import keras
import numpy as np

from gradmesh.keras_import import internals
from gradmesh.keras_import.activations import (
    activation_of_operation,
    activation_of_option,
    is_activation,
)
from gradmesh.keras_import.calls import Call
from gradmesh.keras_import.masks import CELLS
from gradmesh.keras_import.operations import Described, index_text
from gradmesh.keras_import.options import (
    Options,
    config_of,
    defaults_of,
    plain,
    refuse_overrides,
    stock_class,
    translate,
)
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.variables import penalty, review_variables
from gradmesh.v1.layers_pb2 import Layer

# The keys are the names of Keras's classes, in lower case. Keras has no layer for the kinds that
# are left out.
_KINDS = {
    field.name.replace("_", ""): field
    for field in Layer.DESCRIPTOR.oneofs_by_name["kind"].fields
    if field.name not in ("reuse", "position_embedding", "slice", "operation")
}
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


def acts_as_layer(call: Call) -> bool:
    """Returns whether the call is one for `describe`. The others are for `describe_operation`."""
    operation = call.operation
    name = stock_class(operation).__name__.lower()
    if name == "softmax" and operation.axis not in (-1, call.outputs[0].ndim - 1):
        return isinstance(operation, keras.Layer)
    if isinstance(operation, keras.Layer) or name == "concatenate":
        return True
    # An operation drops masks, where the layer of the same name keeps them.
    is_plain = all(
        isinstance(x, keras.KerasTensor) and "float" in x.dtype and internals.mask_of(x) is None
        for x in call.inputs
    )
    return (is_plain and name in ("add", "multiply")) or is_activation(operation)


def describe(operation: keras.Operation, review: Review) -> Described | None:
    """Returns the layer's kind and options, or refuses it and returns None if it is unsupported."""
    name = stock_class(operation).__name__.lower()
    field = _KINDS.get(name)
    if field is None and name not in ("cropping1d", "cropping2d") and not is_activation(operation):
        review.refuse("gradmesh has no such layer")
        return None
    refuse_overrides(operation, review)
    if is_activation(operation) and not (field and _needs_own_kind(operation)):
        refuse_activity_penalty(operation, review)
        if isinstance(operation, keras.layers.Softmax) and np.ravel(operation.axis).tolist() != [
            -1
        ]:
            return _softmax(operation, review)
        return "activation", {"activation": activation_of_operation(operation, review)}
    if field is None:
        return _cropping(operation, review)
    if field.name == "bidirectional":
        return field.name, _bidirectional(operation, field.message_type, review)
    return field.name, _options(operation, field.message_type, review)


def refuse_activity_penalty(layer: keras.Operation, review: Review) -> None:
    penalty("activity_regularizer", getattr(layer, "activity_regularizer", None), None, review)


def _needs_own_kind(operation: keras.Operation) -> bool:
    """Returns whether a ReLU or a LeakyReLU has options that none of the activations has."""
    trial = Review()
    activation_of_operation(operation, trial)
    return isinstance(operation, keras.Layer) and bool(trial.refusals)


def _softmax(layer: keras.layers.Softmax, review: Review) -> Described:
    if np.size(layer.axis) != 1:
        review.refuse(f"axis={plain(layer.axis)} is not supported; give one axis")
    return "operation", {"function": "softmax", "axis": plain(layer.axis)}


def _cropping(layer: keras.Layer, review: Review) -> Described:
    _options(layer, None, review, cropping=layer.cropping)
    margins = np.reshape(layer.cropping, (-1, 2)).tolist()
    ranges = [slice(before or None, -after or None) for before, after in margins]
    return "slice", {"index": index_text([slice(None), *ranges])}


def _options(layer: keras.Operation, message: Any, review: Review, **fixed: Any) -> Options:
    """Converts a layer's config to options of the descriptor `message`.

    `fixed` has the values that gradmesh requires for options where it differs from Keras's default.
    """
    config = config_of(layer, review)
    for option in config.keys() & {"activation", "recurrent_activation"}:
        config[option] = activation_of_option(option, getattr(layer, option), review)
    if isinstance(layer, keras.layers.MultiHeadAttention):
        _simplify_attention(config, review)
    if isinstance(layer, keras.Layer):
        config = _with_flat_lists(layer, config, review)
    if not config.get("recurrent_dropout"):
        config.pop("recurrent_dropout", None)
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


def _with_flat_lists(layer: keras.Layer, config: Options, review: Review) -> Options:
    """Returns a config in which arrays and adapted values are flat lists, as a job takes them."""
    config = dict(config)
    if isinstance(layer, keras.layers.Normalization):
        # The axis 0 stands for Keras's axis=None. Adapted statistics are variables.
        config["axis"] = layer.axis or 0
        if layer.input_mean is not None:
            config |= {"mean": _values(layer.mean), "variance": _values(layer.variance)}
    elif isinstance(layer, keras.layers.Rescaling):
        config |= {"scale": _values(layer.scale), "offset": _values(layer.offset)}
        shapes = [np.shape(layer.scale), np.shape(layer.offset)]
        if any(size > 1 for shape in shapes for size in shape[:-1]):
            review.refuse("its scale and offset may vary only along the last axis")
    elif isinstance(layer, keras.layers.Discretization):
        # These two options only say how `adapt` finds the boundaries.
        del config["num_bins"], config["epsilon"]
        if layer.bin_boundaries is None or len(layer.bin_boundaries) == 0:
            review.refuse("it has no bin_boundaries; call its adapt method first")
        else:
            config["bin_boundaries"] = np.asarray(layer.bin_boundaries, np.float32).tolist()
    elif isinstance(layer, keras.layers.ZeroPadding1D | keras.layers.ZeroPadding2D):
        config["padding"] = np.ravel(layer.padding)
    elif isinstance(layer, keras.layers.Masking) and np.size(layer.mask_value) != 1:
        review.refuse("its mask_value must be a single number")
    elif isinstance(layer, keras.layers.Masking):
        [config["mask_value"]] = _values(layer.mask_value)
    for option, value in config.items():
        if isinstance(value, list | float) and not _is_finite(value):
            review.refuse(f"its {option} must be finite")
    return config


def _values(array: Any) -> list[float]:
    """Returns the elements as float32 holds them, or a single one if they are all equal."""
    values = np.ravel(keras.ops.convert_to_numpy(keras.ops.cast(array, "float32")))
    return list((values[:1] if values.min() == values.max() else values).tolist())


def _is_finite(value: Any) -> bool:
    return all(np.isfinite(x) for x in keras.tree.flatten(value) if isinstance(x, float))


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
    cells = {getattr(_KINDS.get(stock_class(side).__name__.lower()), "name", "") for side in sides}
    if len(cells) > 1 or not cells <= set(CELLS):
        found = " and ".join(type(side).__name__ for side in sides)
        review.refuse(f"it needs two LSTMs, two GRUs or two SimpleRNNs, but has {found}")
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
