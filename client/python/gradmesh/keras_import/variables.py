"""Names the variables of one Keras layer as a job does, and converts their regularizers."""

from typing import Any

import keras

from gradmesh.keras_import import internals
from gradmesh.keras_import.options import Options, name_of, plain
from gradmesh.keras_import.review import Review

# A Normalization layer keeps these from its `adapt` method.
ADAPTED = ("mean", "variance")
STATISTICS = ("moving_mean", "moving_variance", *ADAPTED)
_NAMES = ("kernel", "recurrent_kernel", "bias", "embeddings", "gamma", "beta", *STATISTICS)
_REGULARIZERS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def variables_of(layer: keras.Operation) -> dict[str, keras.Variable]:
    """Returns the layer's variables by their names within the layer, such as "kernel".

    Keras's own paths also contain cells and wrappers, which a job's names omit.
    """
    if isinstance(layer, keras.layers.Bidirectional):
        sides = {"forward": layer.forward_layer, "backward": layer.backward_layer}
        return {
            f"{side}/{name}": variable
            for side, inner in sides.items()
            for name, variable in variables_of(inner).items()
        }
    parts = 2 if isinstance(layer, keras.layers.MultiHeadAttention) else 1
    return {"/".join(v.path.split("/")[-parts:]): v for v in weights_in_use(layer)}


def weights_in_use(layer: keras.Operation) -> list[keras.Variable]:
    """Returns the weights of a layer or a model, but for each Normalization's unused `count`."""
    if not isinstance(layer, keras.Layer):
        return []
    unused = {id(inner.count) for inner in adapted_layers(layer)}
    return [variable for variable in layer.weights if id(variable) not in unused]


def adapted_layers(model: keras.Layer) -> list[keras.layers.Normalization]:
    """Returns the Normalization layers whose statistics are variables."""
    return [
        layer
        for layer in internals.all_layers(model)
        if isinstance(layer, keras.layers.Normalization) and hasattr(layer, "adapt_mean")
    ]


def review_variables(layer: keras.Layer, message: Any, review: Review) -> Options:
    """Returns the layer's regularizer options.

    They are read from the variables, as Keras does in training: the layer's own attributes may
    have been changed since it was built.
    """
    penalties: Options = {}
    for variable in weights_in_use(layer):
        if variable.name not in _NAMES:
            review.refuse(f'gradmesh does not support its variable "{variable.name}"')
        role = variable.name.removesuffix("_kernel")
        if variable.constraint is not None:
            review.refuse(f"{role}_constraint={name_of(variable.constraint)} is not supported")
        option = f"{role}_regularizer"
        value = penalty(option, variable.regularizer, message, review)
        if penalties.setdefault(option, value) != value:
            review.refuse(f"its variables differ in their {option}")
    return {option: value for option, value in penalties.items() if value}


def penalty(option: str, regularizer: Any, message: Any, review: Review) -> Options | None:
    """Converts `regularizer` to the value of the field `option` in the descriptor `message`."""
    if regularizer is None:
        return None
    if message is None or option not in message.fields_by_name:
        review.refuse(f"{option} is not supported on this layer")
        return None
    if type(regularizer) not in _REGULARIZERS:
        review.refuse(f"{option}={name_of(regularizer)} is not supported; use L1, L2 or L1L2")
        return None
    return {norm: plain(factor) for norm, factor in regularizer.get_config().items()}
