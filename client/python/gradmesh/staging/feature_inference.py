"""Infers the features that a job needs but does not declare, for `StagedData`."""

import glob
import os
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.job_file import as_list
from gradmesh.media import has_media_name, has_table_name, media_kind
from gradmesh.staging.cells import plain_column
from gradmesh.staging.media import is_file_cell
from gradmesh.staging.model import inputs_of
from gradmesh.staging.tables import Table
from gradmesh.v1 import program_pb2

_INTEGER_TYPES = (program_pb2.INT64, program_pb2.INT32, program_pb2.BOOL)
# A folder counts as one of images by so many of its files.
_FILES_SEEN = 100


def infer_features(
    declared: Collection[str],
    inputs: Mapping[str, program_pb2.Value],
    losses: object,
    table: Table | None,
) -> dict[str, str]:
    """Returns the kind of each undeclared feature that a model input or a loss reads.

    `inputs` are the exported model's inputs, and `table` is an in-memory training table, if there
    is one. A feature that cannot be inferred is omitted, and the engine reports it.
    """
    features = {}
    for name, value in inputs.items():
        if name in declared:
            continue
        if table and name in table.names and str in _types(table, name):
            raise BadInputError(
                f"data.features: the model's input {name!r} takes numbers, but that column holds "
                'text; declare it as a "category", a "label" or Tokens'
            )
        features[name] = "id" if value.type in _INTEGER_TYPES else "number"
    for loss in as_list(losses):
        for role in ("label", "sample_weight", "mask"):
            column = loss.get(role) if isinstance(loss, Mapping) else None
            if table and column in table.names and column not in {*declared, *features}:
                features[column] = _kind(table, column) if role == "label" else "number"
    return features


def infer_media_features(
    declared: Mapping[str, Any], model: object, losses: object, rows: object
) -> dict[str, Any]:
    """Returns the undeclared features that follow from images or sounds in the training data.

    `rows` is a `Table` or a path. The features are an image for a model's input of four dimensions,
    the classes of a folder, and the attention mask of a sound's samples.
    """
    inputs = {name: value for name, value in inputs_of(model).items() if name not in declared}
    pixels = [n for n, v in inputs.items() if len(v.shape) == 4 and v.type not in _INTEGER_TYPES]
    features: dict[str, Any] = {}
    if isinstance(rows, Table):
        for name in pixels:
            column = name if name in rows.names or len(pixels) > 1 else "image"
            if column in rows.names and is_file_cell(rows.first_cell(column)):
                features[name] = {"image": _example_size(model, name), "column": column}
    elif isinstance(rows, str) and not has_table_name(rows):
        if len(pixels) == 1 and _has_images(rows):
            features[pixels[0]] = {"image": _example_size(model, pixels[0])}
        if features or any(map(media_kind, declared.values())):
            labels = [loss.get("label") for loss in as_list(losses) if isinstance(loss, Mapping)]
            for name in ("label", "labels"):
                if name in inputs or (name in labels and name not in declared):
                    features[name] = "label"
    sounds = [name for name, feature in declared.items() if media_kind(feature) == "audio"]
    has_column = isinstance(rows, Table) and "attention_mask" in rows.names
    if len(sounds) == 1 and "attention_mask" in inputs and not has_column:
        features["attention_mask"] = {"mask": {"of": sounds[0]}}
    return features


def _example_size(model: object, name: str) -> dict[str, Any]:
    """Returns the options that give images the size and the channels of the export's example."""
    shape = getattr(model, "example_shapes", {}).get(name)
    if shape is None:
        return {}
    is_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
    channels, *size = (shape[3], *shape[1:3]) if is_last else shape[1:]
    color = "gray" if channels == 1 else "rgb"
    return {"size": size, "color": color, "channels": "last" if is_last else "first"}


def _has_images(path: str) -> bool:
    """Returns whether a folder or a pattern on this host stands mainly for images."""
    names = list(islice(_file_names(path), _FILES_SEEN))
    return sum(map(has_media_name, names)) > sum(map(has_table_name, names))


def _file_names(path: str) -> Iterator[str]:
    for match in [path] if os.path.lexists(path) else glob.iglob(path):  # noqa: PTH207
        yield match
        for _, _, names in os.walk(match, followlinks=True):
            yield from names


def _kind(table: Table, name: str) -> str:
    types = _types(table, name)
    return "label" if str in types else "number" if float in types else "id"


def _types(table: Table, name: str) -> set[type]:
    """Returns the Python types of a column's values, including those nested in lists."""
    types: set[type] = set()
    for block in table.blocks([name]):
        dtype = getattr(block.columns[name], "dtype", None)
        if dtype is not None and dtype.kind in "biuf":
            return {float if dtype.kind == "f" else int}
        values: list[Any] = plain_column(block, name, may_be_missing=True)
        while values:
            types.update(map(type, values))
            values = [item for value in values if isinstance(value, list) for item in value]
    return types
