"""Maps Keras's activation functions, layers and operations to a job's activation names."""

from typing import Any

import keras

from gradmesh.keras_import.options import (
    config_of,
    name_of,
    refuse_overrides,
    stock_class,
    translate,
)
from gradmesh.keras_import.review import Review

_NAMES = (
    *("celu", "elu", "exponential", "gelu", "hard_sigmoid", "hard_silu", "hard_tanh"),
    *("leaky_relu", "linear", "log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu"),
    *("sigmoid", "silu", "softmax", "softplus", "tanh"),
)
# The keys are the class names of layers and operations, in lower case.
_BY_CLASS = {name.replace("_", ""): name for name in _NAMES} | {
    "exp": "exponential",
    "identity": "linear",
}
# gradmesh's activations have no options, so Keras's options must have these values.
_FIXED_OPTIONS: dict[str, dict[str, Any]] = {
    "celu": {"alpha": 1},
    "elu": {"alpha": 1},
    "gelu": {"approximate": False},
    "leaky_relu": {"negative_slope": 0.2},
    "log_softmax": {"axis": -1},
    "relu": {"negative_slope": 0, "threshold": 0},
    "relu6": {"negative_slope": 0, "threshold": 0, "max_value": 6},
    "softmax": {"axis": -1},
}


def is_activation(operation: Any) -> bool:
    return stock_class(operation).__name__.lower() in _BY_CLASS


def activation_of_operation(operation: keras.Operation, review: Review) -> str:
    """Returns the activation of a layer such as ReLU, or an operation such as `keras.ops.relu`."""
    name = _BY_CLASS[stock_class(operation).__name__.lower()]
    config = config_of(operation, review)
    # `layers` sends an operation here only if its softmax is over the last axis.
    if name == "softmax" and not isinstance(operation, keras.Layer):
        config.pop("axis", None)
    if name == "relu" and config.get("max_value") == 6:
        name = "relu6"
    elif name == "relu" and config.get("negative_slope") == 0.2:
        name = "leaky_relu"
    fixed = {"threshold": 0} | _FIXED_OPTIONS.get(name, {})
    translate(config, None, fixed, review, ignored={"name", "dtype", "trainable"})
    return name


def activation_of_option(option: str, function: Any, review: Review) -> str:
    """Returns the activation that a layer's option, such as `activation=`, is set to.

    Functions are matched by identity, since a custom one may have the name of one of Keras's.
    """
    if isinstance(function, keras.Layer) and is_activation(function):
        refuse_overrides(function, review)
        return activation_of_operation(function, review)
    for name in _NAMES:
        # keras.ops.gelu defaults to the tanh approximation, unlike keras.activations.gelu.
        modules = [keras.activations] if name == "gelu" else [keras.activations, keras.ops]
        if any(function is getattr(module, name, name) for module in modules):
            return name
    review.refuse(f"{option}={name_of(function)} is not one of the supported activations")
    return "linear"
