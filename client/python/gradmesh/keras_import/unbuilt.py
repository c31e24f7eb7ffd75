"""Builds a Sequential model that has no `keras.Input` from its data, as Keras's `fit` does."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from gradmesh.errors import ExportError
from gradmesh.job_file import as_list, is_path
from gradmesh.keras_import import internals
from gradmesh.keras_import.datasets import as_array, first_batch
from gradmesh.staging.sparse_rows import is_sparse
from gradmesh.staging.tables import Table

type RowShape = tuple[int | None, ...]

_INPUT = "x"


def build_from_data(model: object, data: object) -> None:
    """Builds `model` for the rows of the feature `x`, if it is a Sequential that is not built.

    `data` is the job's `data` section as the user gave it.

    Raises:
        ExportError: The data does not show the shape of a row, or the model does not take it.
        BadInputError: The training data is no valid table or PyDataset.
    """
    if not isinstance(model, keras.Sequential) or internals.graph_of(model) is not None:
        return
    shape = _row_shape(data) if isinstance(data, Mapping) else None
    if shape is None:
        raise ExportError(
            "the Sequential model is not built, and its data does not show the shape of a row; "
            "use a model that starts with a keras.Input, or give the training data as arrays"
        )
    # A job gives a single number an axis of its own, and a single id none.
    if not shape and not isinstance(next(iter(model.layers), None), keras.layers.Embedding):
        shape = (1,)
    try:
        model.build((None, *shape))
    except ValueError as error:
        raise ExportError(
            f"the Sequential model cannot be built for rows of the shape {list(shape)}: {error}"
        ) from error


def _row_shape(data: Mapping[str, Any]) -> RowShape | None:
    features = data.get("features")
    feature = features.get(_INPUT, {}) if isinstance(features, Mapping) else {}
    options = feature if isinstance(feature, Mapping) else {str(feature): {}}
    if (declared := _declared_shape(options)) is not None:
        return declared
    first = next(iter(as_list(data.get("train"))), None)
    if first is None or is_path(first):
        return None
    if isinstance(first, keras.utils.PyDataset):
        batch = first_batch(first, "data.train")
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        if isinstance(inputs, Mapping) or (isinstance(inputs, tuple | list) and len(inputs) == 1):
            inputs = next(iter(inputs.values() if isinstance(inputs, Mapping) else inputs))
        return _shape_of_column({_INPUT: as_array(inputs)}, _INPUT)
    return _shape_of_column(first, str(options.get("column", _INPUT)))


def _declared_shape(feature: Mapping[str, Any]) -> RowShape | None:
    """Returns the shape of a row if the feature's options decide it."""
    if columns := as_list(feature.get("columns")):
        return (len(columns),)
    for kind in feature.keys() & {"id", "category", "text", "sparse"}:
        options = feature[kind] or {}
        if size := options.get("length") or options.get("size"):
            return (size,)
        if kind == "text" or "separator" in feature:
            return (None,)
    return None


def _shape_of_column(table: Any, name: str) -> RowShape:
    """Returns the shape of a column's rows, with None for a length in which they differ."""
    if isinstance(table, Mapping) and is_sparse(table.get(name)):
        return tuple(table[name].shape[1:])
    shapes: set[tuple[int, ...]] = set()
    for block in Table(table, "data.train").blocks([name]):
        cells = block.columns[name]
        if isinstance(cells, np.ndarray) and cells.dtype != object:
            return tuple(cells.shape[1:])
        shapes.update(np.array(cell, object).shape for cell in cells)
    deepest = max(shapes, key=len)
    return deepest if len(shapes) == 1 or not deepest else (None, *deepest[1:])
