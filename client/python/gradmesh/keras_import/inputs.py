"""Names the inputs of a Keras model, which become a job's features."""

import re
from itertools import chain, count

import keras

from gradmesh.keras_import import internals


def input_keys(graph: keras.Model) -> list[str]:
    """Returns the key under which Keras expects each input in a dictionary."""
    structure = internals.input_structure(graph)
    keys = {id(x): key for key, x in structure.items()} if isinstance(structure, dict) else {}
    return [keys.get(id(tensor), tensor.name) for tensor in graph.inputs]


def name_inputs(graph: keras.Model) -> dict[str, keras.KerasTensor]:
    """Returns the inputs by feature name.

    Keras's automatic names depend on what was built before, so they become `x`, or `x0`, `x1`, ...
    """
    keys = input_keys(graph)
    inputs = {}
    for index, (key, tensor) in enumerate(zip(keys, graph.inputs, strict=True)):
        if re.fullmatch(r"(input_layer|keras_tensor)(_\d+)?(CLONE)?", key):
            stem = "x" if len(keys) == 1 else f"x{index}"
            names = chain([stem], (f"{stem}_{number}" for number in count(2)))
            inputs[next(name for name in names if name not in keys)] = tensor
        else:
            inputs[key] = tensor
    return inputs
