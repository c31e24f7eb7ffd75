"""Infers the features that a job needs but does not declare, for `StagedData`."""

from collections.abc import Collection, Mapping
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.job_file import as_list
from gradmesh.staging.cells import plain_column
from gradmesh.staging.tables import Table
from gradmesh.v1 import program_pb2

_INTEGER_TYPES = (program_pb2.INT64, program_pb2.INT32, program_pb2.BOOL)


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
