"""Names the layers and variables of an exported Keras model, such as "block/attention/kernel".

Keras's own paths are not unique, and depend on when a layer was built. These names follow the
model's structure: a layer of a Sequential or functional model keeps its name, and any other layer
or variable takes that of the attribute which holds it.
"""

from collections.abc import Container, Iterator, Mapping
from itertools import chain, count
from typing import Any

import keras

from gradmesh.keras_export import internals
from gradmesh.keras_import.internals import graph_of


class Names:
    """Holds all layers below a model, and all its weights, by name."""

    def __init__(self, model: keras.Model) -> None:
        self.layers: dict[str, keras.Layer] = {}
        self.variables: dict[str, keras.Variable] = {}
        self._seen: set[int] = set()
        self._visit(model, "")

    def add_variable(self, name: str, variable: keras.Variable) -> None:
        """Names a variable, unless it has a name already."""
        if id(variable) not in self._seen:
            self.variables[self._claim(name, variable)] = variable

    def _visit(self, layer: keras.Layer, prefix: str) -> None:
        is_graph = isinstance(layer, keras.Sequential) or graph_of(layer) is not None
        held = {} if is_graph else _attribute_names(layer)
        for variable in internals.own_weights(layer):
            self.add_variable(prefix + held.get(id(variable), variable.name), variable)
        # `Sequential.layers` leaves out the functional model that wraps the same layers.
        for part in [*(layer.layers if is_graph else []), *internals.sublayers(layer)]:
            if id(part) not in self._seen:
                name = self._claim(prefix + held.get(id(part), part.name), part)
                self.layers[name] = part
                self._visit(part, f"{name}/")

    def _claim(self, name: str, owner: object) -> str:
        self._seen.add(id(owner))
        # PyTorch reserves the dot for its own paths.
        return unused(name.replace(".", "_"), self.layers, self.variables)


def unused(name: str, *taken: Container[str]) -> str:
    """Returns `name`, with the suffix _2, _3 and so on if it is taken."""
    candidates = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(each for each in candidates if not any(each in names for names in taken))


def _attribute_names(layer: keras.Layer) -> dict[int, str]:
    """Maps the id of each layer and variable in an attribute to a name such as "blocks_0"."""
    names: dict[int, str] = {}
    for attribute, item in sorted(internals.attributes(layer).items()):
        for name, held in _held(attribute.lstrip("_"), item):
            names.setdefault(id(held), name)
    return names


def _held(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, keras.Layer | keras.Variable):
        yield name, item
    elif isinstance(item, list | tuple | Mapping):
        for key, part in item.items() if isinstance(item, Mapping) else enumerate(item):
            if isinstance(key, int | str):
                yield from _held(f"{name}_{key}", part)
