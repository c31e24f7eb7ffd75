"""`Call`, one application of a layer or an operation in a Keras graph, with its arguments."""

import inspect
from dataclasses import dataclass
from typing import Any

import keras

from gradmesh.keras_import import internals
from gradmesh.keras_import.options import Options, defaults_of, translate
from gradmesh.keras_import.review import Review

# These parameters of `call` are inputs, in addition to the first parameter.
_INPUT_PARAMETERS = ("value", "key", "x2")


@dataclass(frozen=True)
class Call:
    """One node of a Keras graph. A shared layer has one Call for each use."""

    operation: keras.Operation
    # The keys are the names of the parameters of `call`, in their order.
    arguments: dict[str, Any]
    outputs: list[keras.KerasTensor]

    @classmethod
    def of_node(cls, node: Any) -> "Call":
        # `fit` and `evaluate` replace any `training` that was given when the model was built.
        keywords = {name: v for name, v in node.arguments.kwargs.items() if name != "training"}
        bound = inspect.signature(node.operation.call).bind_partial(
            *node.arguments.args, **keywords
        )
        return cls(node.operation, dict(bound.arguments), node.outputs)

    @property
    def first_argument(self) -> Any:
        return next(iter(self.arguments.values()))

    @property
    def inputs(self) -> list[Any]:
        others = [self.arguments.get(name) for name in _INPUT_PARAMETERS]
        return _flat([self.first_argument, others])

    @property
    def initial_state(self) -> list[Any]:
        return _flat(self.arguments.get("initial_state"))

    @property
    def tensors_read(self) -> list[keras.KerasTensor]:
        """The tensor arguments, except for masks, which gradmesh derives itself."""
        given = [value for name, value in self.arguments.items() if not name.endswith("mask")]
        return [value for value in _flat(given) if isinstance(value, keras.KerasTensor)]

    def options(self, message: Any, review: Review) -> Options:
        """Converts arguments such as `use_causal_mask` to options of the descriptor `message`."""
        if not all(isinstance(x, keras.KerasTensor) for x in self.inputs + self.initial_state):
            review.refuse("a constant as an input is not supported")
        handled = {next(iter(self.arguments)), *_INPUT_PARAMETERS, "initial_state", "training"}
        rest = {}
        for name, value in self.arguments.items():
            if name in handled or not _flat(value):
                continue
            if name.endswith("mask") and name != "use_causal_mask":
                self._review_mask(name, review)
            else:
                rest[name] = value
        return translate(rest, message, defaults_of(type(self.operation).call), review)

    def _review_mask(self, name: str, review: Review) -> None:
        """Refuses a mask argument unless it is the mask that Keras propagates from the input."""
        owner = self.first_argument if name == "mask" else self.arguments.get(name[: -len("_mask")])
        carried = [internals.mask_of(x) for x in keras.tree.flatten(owner)]
        if not _same_values(keras.tree.flatten(self.arguments[name]), carried):
            review.refuse(
                f"its {name} argument is not supported; masks come from mask_zero and Masking"
            )


def _flat(structure: Any) -> list[Any]:
    return [item for item in keras.tree.flatten(structure) if item is not None]


def _same_values(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(_same_value, these, those))


def _same_value(a: Any, b: Any) -> bool:
    """Compares structurally, since a model that was saved and loaded computes each mask twice."""
    if a is b:
        return True
    if not (isinstance(a, keras.KerasTensor) and isinstance(b, keras.KerasTensor)):
        return isinstance(a, int | float) and type(a) is type(b) and a == b
    first, second = internals.producer_of(a), internals.producer_of(b)
    if type(first.operation) is not type(second.operation):
        return False
    if isinstance(first.operation, keras.Layer):
        return False
    return _same_values(_operands(first), _operands(second))


def _operands(node: Any) -> list[Any]:
    settings = {name: v for name, v in node.operation.get_config().items() if name != "name"}
    return _flat([node.arguments.args, node.arguments.kwargs, settings])
