"""Converts a model's optimizer and precision, and refuses what no trace could reproduce."""

from types import SimpleNamespace
from typing import Any

import keras

from gradmesh.keras_export.names import Names
from gradmesh.keras_import.optimizer import describe_optimizer
from gradmesh.keras_import.options import Options, name_of, stock_class
from gradmesh.keras_import.precision import describe_precision
from gradmesh.keras_import.review import Review

# A job has its own training loop, so code in these methods would never run.
_LOOP_METHODS = {
    "train_step": "compute the loss in call or compute_loss, or with add_loss",
    "test_step": "compute the loss in call or compute_loss, or with add_loss",
    "compute_metrics": "give the metrics to compile",
    **dict.fromkeys(("fit", "make_train_function"), "train a model with Keras's own loop"),
}


def describe_training(model: keras.Model, names: Names, review: Review) -> Options:
    """Returns the job's sections `optimizer` and `train`, and reports obstacles to `review`."""
    _review_obstacles(model, names, review)
    if getattr(model, "optimizer", None) is None:
        review.refuse("it must be compiled with a loss and an optimizer")
        return {}
    # The Program itself says which variables are frozen, and which layers stay in float32.
    parts: Any = SimpleNamespace(
        variables=names.variables,
        frozen=[],
        keras_layers=[
            (layer, "", _about(name, layer, review)) for name, layer in names.layers.items()
        ],
    )
    return {
        "optimizer": describe_optimizer(model.optimizer, parts, review),
        "train": describe_precision(model.optimizer, parts),
    }


def _about(name: str, layer: keras.Layer, review: Review) -> Review:
    return review.about(f'layer "{name}" ({type(layer).__name__})')


def _review_obstacles(model: keras.Model, names: Names, review: Review) -> None:
    for method, remedy in _LOOP_METHODS.items():
        if overrides(model, method):
            review.refuse(f"it overrides {method}, which gradmesh cannot run; {remedy}")
    for name, layer in names.layers.items():
        own = _about(name, layer, review)
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            own.refuse("stateful=True is not supported")
        if (
            getattr(layer, "units", 0) == 1
            and name_of(getattr(layer, "activation", "")) == "softmax"
        ):
            own.refuse("a softmax over one unit is always 1, so nothing can be learnt; use sigmoid")
        if isinstance(layer, keras.layers.TorchModuleWrapper) and list(layer.module.buffers()):
            own.refuse("its PyTorch module has buffers, which are not among Keras's weights")
    trained = {id(variable) for variable in model.trainable_weights}
    for name, variable in names.variables.items():
        own = review.about(f'variable "{name}"')
        if id(variable) in trained and variable.constraint is not None:
            own.refuse(
                f"constraint={name_of(variable.constraint)} is not supported, since gradmesh runs "
                "nothing after an update; apply it to the weight in call instead"
            )
        if id(variable) in trained and variable.overwrite_with_gradient:
            own.refuse("overwrite_with_gradient=True is not supported")


def overrides(thing: object, method: str) -> bool:
    """Returns whether an object or its class replaces a method of Keras."""
    stock = getattr(stock_class(thing), method)
    return method in vars(thing) or getattr(type(thing), method) is not stock
