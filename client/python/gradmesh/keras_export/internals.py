"""Wraps the private attributes of Keras that the export reads, beside keras_import.internals."""

from typing import Any

import keras

from gradmesh.keras_import.internals import all_layers


class RecordingScope(keras.StatelessScope):  # type: ignore[misc]
    """Keeps assignments and added losses away from the model, and records the variables in use."""

    def __init__(self, values: dict[int, Any], is_training: bool) -> None:
        """`values` maps the id of a variable to the tensor that stands for it."""
        super().__init__(collect_losses=True)
        self.state_mapping = dict(values)
        self.is_training = is_training
        self.read: dict[int, keras.Variable] = {}
        self.assigned: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Any:
        self.read[id(variable)] = variable
        return self.state_mapping.get(id(variable), variable._value)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        self.assigned[id(update[0])] = update[0]
        super().add_update(update)


def call_as_fit_does(model: keras.Model, x: Any, training: bool) -> Any:
    """A model whose `call` has no parameter `training` always runs as in inference."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def build_as_fit_does(model: keras.Model, x: Any) -> None:
    """Creates the variables that the model lacks. `x` holds KerasTensors."""
    keras.src.backend.compute_output_spec(model, x, training=False)
    model._post_build()


def whole_loss(model: keras.Model, x: Any, y: Any, outputs: Any, weights: Any, mode: bool) -> Any:
    """Calls `compute_loss`, with the argument `training` only if it takes one."""
    return model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=weights, training=mode)


def added_losses(model: keras.Model) -> list[Any]:
    """Returns what the last call gave to `add_loss`, without the penalties of the weights."""
    return [loss for layer in all_layers(model) for loss in layer._get_own_losses()]


def forget_added_losses(layers: list[keras.Layer]) -> None:
    for layer in layers:
        layer._loss_ids.clear()


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def attributes(layer: keras.Layer) -> dict[str, Any]:
    """Returns a layer's attributes without Keras's lists of all its layers and variables."""
    lists = ("_layers", "_trainable_variables", "_non_trainable_variables", "_modules")
    # PyTorch moves the attributes that are layers to `_modules`.
    every = vars(layer) | vars(layer).get("_modules", {})
    return {name: item for name, item in every.items() if name not in lists}


def loss_keys(model: keras.Model) -> list[str]:
    """Returns the keys of the `loss` that `compile` was given, if that is a dictionary."""
    given = getattr(getattr(model, "_compile_loss", None), "_user_loss", None)
    return list(given) if isinstance(given, dict) else []


def takes(layer: keras.Layer, argument: str) -> bool:
    return argument in layer.call_signature_parameters
