"""Finds the features that a Keras model reads, and builds the model on them if it is not built."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from gradmesh.errors import ExportError
from gradmesh.keras_export import internals
from gradmesh.keras_export.examples import Column, Examples
from gradmesh.keras_import.internals import input_structure
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.review import Review

GIVE_EXAMPLE = 'pass a few rows as the model takes them, as in example={"x": x[:8], "y": y[:8]}'


@dataclass(frozen=True)
class Inputs:
    """The model's features by name, and those names in the structure that the model takes."""

    columns: dict[str, Column]
    structure: Any

    def packed(self, features: Mapping[str, Any]) -> Any:
        return keras.tree.map_structure(features.__getitem__, self.structure)


def inputs_of_graph(network: Network, examples: Examples, review: Review) -> Inputs:
    """Returns the inputs of a Sequential or functional model, which states their shapes."""
    columns = {}
    for name, tensor in network.inputs.items():
        if tensor.sparse or tensor.dtype == "string":
            kind, remedy = ("sparse", "dense") if tensor.sparse else ("text", "ids")
            review.about(f'input "{name}"').refuse(f"a traced model takes {remedy}, not {kind}")
            continue
        shape = tuple(tensor.shape[1:])
        dtype = "int64" if "int" in tensor.dtype else tensor.dtype
        dtype = dtype if dtype in ("int64", "bool", "float64") else "float32"
        column = examples.column(name)
        if column and _fits(column.rows.shape[1:], shape):
            columns[name] = Column(column.rows.astype(dtype), shape)
        else:
            columns[name] = Column.synthetic(shape, dtype)
    return Inputs(
        columns, keras.tree.pack_sequence_as(input_structure(network.graph), list(network.inputs))
    )


def inputs_of_subclass(model: keras.Model, examples: Examples, others: Collection[str]) -> Inputs:
    """Returns the column `x`, or the list of `x0`, `x1`, ..., or else a dictionary of the columns.

    `others` are the columns that hold labels or weights.
    """
    names = [n for n in examples.names if n not in others and not re.fullmatch(r"y\d*", n)]
    numbered = [f"x{index}" for index in range(sum(bool(re.fullmatch(r"x\d+", n)) for n in names))]
    structures: list[Any]
    if "x" in names and not numbered:
        structures = ["x", {name: name for name in names}]
    elif numbered and set(numbered) <= set(names):
        structures = [numbered]
    else:
        structures = [*(names if len(names) == 1 else []), {name: name for name in names}]

    failures = []
    for structure in structures:
        columns = {name: examples.column(name) for name in keras.tree.flatten(structure)}
        known = {name: column for name, column in columns.items() if column}
        if not columns or len(known) < len(columns):
            missing = next((f'"{name}"' for name in columns if name not in known), "its inputs")
            failures.append(f"the shape and type of {missing} are not known; {GIVE_EXAMPLE}")
            break
        inputs = Inputs(known, structure)
        if (failure := _build(model, inputs)) is None:
            return inputs
        failures.append(failure)
    raise ExportError(f"gradmesh cannot call this {type(model).__name__}: {failures[0]}")


def _build(model: keras.Model, inputs: Inputs) -> str | None:
    """Builds the model, and returns None if it takes these inputs, or else the reason."""
    x = inputs.packed(
        {
            name: keras.KerasTensor(column.batch(3).shape, column.rows.dtype.name)
            for name, column in inputs.columns.items()
        }
    )
    try:
        internals.build_as_fit_does(model, x)
    # The user's code may raise anything.
    except Exception as error:
        shapes = inputs.packed({n: str(list(c.rows.shape[1:])) for n, c in inputs.columns.items()})
        return (
            f"it fails on the columns {inputs.structure}, whose rows have the shapes {shapes}, "
            f"with {cause_of(error)}. Name a single input x, those of a list x0, x1 and so on, and "
            "those of a dictionary by their keys"
        )
    return None


def cause_of(error: BaseException) -> str:
    """Returns an error's message without the colours and the arguments that Keras adds."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received")[0]
    kind = "" if isinstance(error, ExportError) else f"{type(error).__name__}: "
    return kind + " ".join(text.split())


def _fits(found: tuple[int, ...], shape: tuple[int | None, ...]) -> bool:
    """A size of 1 does not fit an open one, since a trace would keep it."""
    return len(found) == len(shape) and all(
        size == wanted if wanted else size > 1 for size, wanted in zip(found, shape, strict=True)
    )
