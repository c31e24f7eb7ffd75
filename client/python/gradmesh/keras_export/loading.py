"""Loads the trained weights of an exported Keras model back into that model."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import keras

from gradmesh.keras_export.names import Names
from gradmesh.keras_import.variables import adapted_layers
from gradmesh.weights import SavedWeights

# The names of variables that the model reads but does not own start with this prefix.
EXTERNAL = "external:"


def faults_in(weights: SavedWeights, model: keras.Model) -> list[str]:
    """Describes each variable of the model that `weights` lacks, or has in another shape."""
    variables = Names(model).variables
    keys, shapes = _keys(variables, weights.shapes), weights.shapes
    return [
        f'"{name}" has the shape {shapes[keys[name]]}, but the model needs {tuple(variable.shape)}'
        if keys[name] in shapes
        else f'"{name}" is missing'
        for name, variable in variables.items()
        if shapes.get(keys[name]) != tuple(variable.shape)
    ]


def load(weights: SavedWeights, model: keras.Model) -> None:
    """Assigns all variables. `faults_in` must have found none."""
    variables = Names(model).variables
    values = {n: weights.read(key, "numpy") for n, key in _keys(variables, weights.shapes).items()}
    for name, variable in variables.items():
        variable.assign(values[name])
    # A Normalization computes with copies of its variables.
    for layer in adapted_layers(model):
        layer.finalize_state()


def _keys(names: Collection[str], saved: Collection[str]) -> Mapping[str, str]:
    """Returns the saved name of each variable.

    Keras numbers unnamed layers across the whole process, so a model that is built again has other
    numbers, in the same order. Those are matched by that order if all else is equal.
    """
    ours, theirs = _by_order(names), _by_order([n for n in saved if not n.startswith(EXTERNAL)])
    if ours.keys() == theirs.keys():
        return {name: theirs[place] for place, name in ours.items()}
    return {name: name for name in names}


def _by_order(names: Collection[str]) -> dict[tuple[tuple[str, int], ...], str]:
    """Keys each name by its parts, in which "dense_7" is ("dense", its rank among its siblings)."""
    paths = {name: tuple(map(_stem_and_number, name.split("/"))) for name in names}
    numbers: defaultdict[object, set[int]] = defaultdict(set)
    for path in paths.values():
        for depth, (stem, number) in enumerate(path):
            numbers[path[:depth], stem].add(number)
    return {
        tuple(
            (stem, sorted(numbers[path[:depth], stem]).index(number))
            for depth, (stem, number) in enumerate(path)
        ): name
        for name, path in paths.items()
    }


def _stem_and_number(part: str) -> tuple[str, int]:
    numbered = re.fullmatch(r"(.*)_(0|[1-9]\d*)", part)
    return (numbered[1], int(numbered[2])) if numbered else (part, -1)
