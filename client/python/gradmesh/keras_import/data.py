"""Takes the data that Keras's `fit` takes and a job does not: sparse matrices and PyDatasets.

The functions here return changed copies of a job's sections.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from gradmesh.errors import BadInputError
from gradmesh.job_file import as_list
from gradmesh.keras_import import internals
from gradmesh.keras_import.datasets import (
    Columns,
    DatasetTable,
    count_rows,
    first_batch,
    has_sample_weights,
)
from gradmesh.keras_import.inputs import input_keys
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.review import Review
from gradmesh.staging.sparse_rows import is_sparse


def with_keras_data(sections: Options, network: Network, review: Review) -> Options:
    """Adapts the complete sections of an imported model's job to its data."""
    graph = network.graph
    structure = internals.output_structure(graph)
    keys = {id(x): key for key, x in structure.items()} if isinstance(structure, dict) else {}
    outputs = [keys.get(id(x), internals.producer_of(x).operation.name) for x in graph.outputs]
    inputs = dict(zip(input_keys(graph), network.inputs, strict=True))
    sections = with_datasets(sections, inputs, outputs, review)
    widths = {name: x.shape[-1] for name, x in network.inputs.items() if x.ndim == 2}
    sections = with_sparse_features(sections, widths)
    _check_sparse_readers(sections, network)
    return sections


def with_datasets(
    sections: Options, inputs: Mapping[str, str], outputs: list[str], review: Review
) -> Options:
    """Replaces each PyDataset by a table, and gives the job its batch size and sample weights.

    `inputs` maps Keras's key of each input to its column. `outputs` has Keras's key of the output
    for each item of the job's `losses`.
    """
    firsts = {
        field: first_batch(part, field)
        for field, part in _parts(sections)
        if isinstance(part, keras.utils.PyDataset)
    }
    if not firsts:
        return sections
    if any(map(has_sample_weights, firsts.values())):
        sections = _with_sample_weights(sections)
    losses = dict(zip(outputs, sections["losses"], strict=True))
    labels, weights = (
        {key: loss[role] for key, loss in losses.items() if role in loss}
        for role in ("label", "sample_weight")
    )
    columns = Columns(inputs, labels, weights)
    sections = _with_parts(
        sections,
        lambda field, part: DatasetTable(part, field, columns) if field in firsts else part,
    )
    for field, table in _parts(sections):
        if field not in firsts or not field.startswith("data.train"):
            continue
        rows = count_rows(next(iter(table.first_batch.values())))
        sections["train"] = {"batch_size": rows} | dict(sections.get("train") or {})
        if table.is_random():
            review.about(field).note(
                "the PyDataset gives other rows each time, but the job reads it once and trains on "
                "those rows in every epoch; to augment in each step, use layers such as "
                "GaussianNoise"
            )
    return sections


def with_sparse_features(sections: Options, widths: Mapping[str, int | None]) -> Options:
    """Makes a sparse feature of each input whose data is a sparse matrix.

    `widths` has the width of each input that is a vector. Sparse labels become dense, as wide as
    the model's outputs are anyway.
    """
    sparse = set()
    for field, part in _parts(sections):
        table = part.first_batch if isinstance(part, DatasetTable) else part
        for name, width in widths.items() if isinstance(table, Mapping) else ():
            if not is_sparse(table.get(name)):
                continue
            if table[name].shape[1:] != (width,):
                raise BadInputError(
                    f'{field}: column "{name}" is a sparse matrix of the shape '
                    f"{table[name].shape}, but the model's input takes {width} values in a row"
                )
            sparse.add(name)
    labels = {loss.get("label") for loss in sections["losses"]}

    def converted(name: str, column: Any) -> Any:
        if name in sparse and isinstance(column, np.ndarray):
            return sys.modules["scipy.sparse"].csr_array(column)
        return column.toarray() if name in labels and is_sparse(column) else column

    sections = _with_parts(
        sections,
        lambda _, part: (
            {name: converted(name, column) for name, column in part.items()}
            if isinstance(part, Mapping)
            else part
        ),
    )
    features = {name: {"sparse": {"size": widths[name]}} for name in sorted(sparse)}
    return _with_features(sections, features) if features else sections


def _check_sparse_readers(sections: Options, network: Network) -> None:
    features = (sections.get("data") or {}).get("features") or {}
    sparse = {
        name
        for name in network.inputs
        if isinstance(features.get(name), Mapping) and "sparse" in features[name]
    }
    dense = {layer["name"] for layer in network.layers if "dense" in layer}
    for layer in network.layers:
        read = sparse.intersection(layer["inputs"])
        if read and layer.get("reuse", layer["name"]) not in dense:
            raise BadInputError(
                f'layer "{layer["name"]}" reads the sparse input "{min(read)}", which only a Dense '
                "layer can do; put it after the first Dense, or give the data as a dense array"
            )


def _with_sample_weights(sections: Options) -> Options:
    """Gives each loss a feature of sample weights, unless it has one."""
    losses = [{"sample_weight": f"{loss['label']}_weight"} | loss for loss in sections["losses"]]
    added = {loss["sample_weight"] for loss in losses} - sections["data"]["features"].keys()
    features: Options = {name: {"number": {}} for name in sorted(added)}
    return _with_features(sections | {"losses": losses}, features)


def _with_features(sections: Options, features: Mapping[str, Any]) -> Options:
    data = sections["data"]
    return sections | {"data": {**data, "features": {**data["features"], **features}}}


def _parts(sections: Options) -> Iterator[tuple[str, Any]]:
    """Yields each path or table of the job's data, with its field, such as "data.train"."""
    data = sections.get("data")
    for split in ("train", "eval") if isinstance(data, Mapping) else ():
        parts = as_list(sections["data"].get(split))
        for index, part in enumerate(parts):
            yield f"data.{split}" + (f"[{index}]" if len(parts) > 1 else ""), part


def _with_parts(sections: Options, change: Callable[[str, Any], Any]) -> Options:
    """Replaces each part of the data by `change(field, part)`."""
    changed = [change(field, part) for field, part in _parts(sections)]
    if not changed:
        return sections
    data = dict(sections["data"])
    for split in ("train", "eval"):
        if isinstance(data.get(split), list | tuple):
            data[split] = [changed.pop(0) for _ in data[split]]
        elif data.get(split) is not None:
            data[split] = changed.pop(0)
    return sections | {"data": data}
