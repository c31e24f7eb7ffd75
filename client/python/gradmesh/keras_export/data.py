"""Takes a PyDataset or a sparse matrix as the data of a traced model, as `keras_import` does."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from gradmesh.job_file import as_list
from gradmesh.keras_export.outputs import Output
from gradmesh.keras_import.data import with_datasets
from gradmesh.keras_import.datasets import as_array, first_batch
from gradmesh.keras_import.inputs import input_keys
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.review import Review
from gradmesh.staging.sparse_rows import is_sparse


class _DenseRows(Sequence[Any]):
    """The rows of a sparse matrix, which are made dense one block at a time."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.tocsr()

    def __len__(self) -> int:
        return int(self._matrix.shape[0])

    def __getitem__(self, rows: Any) -> Any:
        is_block = isinstance(rows, slice)
        return self._matrix[rows].toarray() if is_block else self._matrix[[rows]].toarray()[0]


def with_dense_columns(data: Mapping[str, Any]) -> Options:
    """Returns the `data` section with no sparse matrices, since a traced model takes none."""

    def dense(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return list(map(dense, part))
        if not isinstance(part, Mapping) or not any(map(is_sparse, part.values())):
            return part
        return {name: _DenseRows(x) if is_sparse(x) else x for name, x in part.items()}

    return {key: dense(item) if key in ("train", "eval") else item for key, item in data.items()}


def inputs_of_dataset(data: Mapping[str, Any], network: Network | None) -> Options | None:
    """Returns the inputs of the first batch as a table, if the training data is a PyDataset."""
    dataset = next(iter(as_list(data.get("train"))), None)
    if not isinstance(dataset, keras.utils.PyDataset):
        return None
    batch = first_batch(dataset, "data.train")
    x = batch[0] if isinstance(batch, tuple | list) else batch
    if isinstance(x, Mapping):
        names = _columns_by_key(network, list(x))
        return {names[key]: as_array(column) for key, column in x.items() if key in names}
    arrays = list(x) if isinstance(x, tuple | list) and hasattr(x[0], "shape") else [x]
    keys = ["x"] if len(arrays) == 1 else [f"x{index}" for index in range(len(arrays))]
    return dict(zip(_columns_by_key(network, keys).values(), map(as_array, arrays), strict=False))


def with_tables(
    sections: Options,
    network: Network | None,
    inputs: list[str],
    outputs: list[Output],
    review: Review,
) -> Options:
    """Replaces each PyDataset by a table, and gives `outputs` any sample weights that it has."""
    data: Options = {"features": {}} | dict(sections.get("data") or {})
    losses = [output.given | {"label": output.label} for output in outputs]
    keys = [output.key for output in outputs]
    whole = sections | {"data": data, "losses": losses}
    whole = with_datasets(whole, _columns_by_key(network, inputs), keys, review)
    for output, loss in zip(outputs, whole.pop("losses"), strict=True):
        output.given |= {key: loss[key] for key in loss.keys() & {"sample_weight"}}
    return whole


def _columns_by_key(network: Network | None, names: list[str]) -> dict[str, str]:
    """Maps Keras's key of each input to its column. Without a graph, both are `names`."""
    if network is None:
        return {name: name for name in names}
    return dict(zip(input_keys(network.graph), network.inputs, strict=True))
