"""Reads a `keras.utils.PyDataset` as a table, one batch at a time, for `data`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from gradmesh.errors import BadInputError
from gradmesh.staging.source import Block
from gradmesh.staging.sparse_rows import is_sparse
from gradmesh.staging.tables import Table


@dataclass(frozen=True)
class Columns:
    """Names the columns that the parts of a batch become.

    Each mapping is in the order of the model's inputs or outputs, and its keys are those under
    which a dictionary in a batch holds them.
    """

    inputs: Mapping[str, str]
    labels: Mapping[str, str]
    # Outputs that a batch has no sample weights for get the weight 1.
    weights: Mapping[str, str]


class DatasetTable(Table):
    """The batches of one epoch as consecutive rows. Errors name the dataset by `field`."""

    def __init__(self, dataset: keras.utils.PyDataset, field: str, columns: Columns) -> None:
        self._dataset = dataset
        self._names = columns
        self.first_batch = _columns_of(first_batch(dataset, field), f"{field}: batch 0", columns)
        super().__init__(self.first_batch, field)

    def blocks(self, wanted: Collection[str]) -> Iterator[Block]:
        start = 0
        for index in range(self._dataset.num_batches):
            place = f"{self.name}: batch {index}"
            batch = _columns_of(self._dataset[index], place, self._names)
            # A `__len__` that counts one batch too many gives an empty batch at the end.
            if not any(map(count_rows, batch.values())):
                continue
            for block in Table(batch, place).blocks(wanted):
                yield replace(block, lines=range(start, start + len(block.lines)))
                start += len(block.lines)

    def is_random(self) -> bool:
        """Returns whether the dataset gives another first batch when it is asked again."""
        again = _columns_of(self._dataset[0], f"{self.name}: batch 0", self._names)
        return not all(_is_equal(column, again[name]) for name, column in self.first_batch.items())


def first_batch(dataset: keras.utils.PyDataset, field: str) -> Any:
    """Begins an epoch and returns its first batch, or raises BadInputError."""
    if dataset.num_batches is None:
        raise BadInputError(
            f"{field}: the PyDataset is endless, but a job reads all its rows before it trains; "
            "give it a num_batches"
        )
    if dataset.num_batches == 0:
        raise BadInputError(f"{field}: the PyDataset has no batches")
    dataset.on_epoch_begin()
    return dataset[0]


def has_sample_weights(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 3 and batch[2] is not None


def count_rows(column: Any) -> int:
    return int(column.shape[0]) if is_sparse(column) else len(column)


def _columns_of(batch: Any, place: str, names: Columns) -> dict[str, Any]:
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        found = f"{len(batch)} items" if isinstance(batch, tuple | list) else type(batch).__name__
        raise BadInputError(
            f"{place}: expected (inputs, labels) or (inputs, labels, sample weights), but found "
            f"{found}"
        )
    columns = _matched(batch[0], names.inputs, f"{place}: its inputs")
    labels = _matched(batch[1], names.labels, f"{place}: its labels")
    columns |= {name: y.toarray() if is_sparse(y) else y for name, y in labels.items()}
    weights = batch[2] if has_sample_weights(batch) else {}
    if has_sample_weights(batch) and not names.weights:
        raise BadInputError(f"{place}: it has sample weights, but the first batch has none")
    if isinstance(weights, Mapping):
        ones = np.ones(count_rows(next(iter(columns.values()))), np.float32)
        unweighted = len(names.weights) > 1 or not weights
        weights = dict.fromkeys(names.weights if unweighted else (), ones) | dict(weights)
    elif not _is_list_of_arrays(weights):
        weights = dict.fromkeys(names.weights, weights)
    return columns | _matched(weights, names.weights, f"{place}: its sample weights")


def _matched(part: Any, names: Mapping[str, str], subject: str) -> dict[str, Any]:
    """Assigns the arrays in one part of a batch to their columns, by key or else by position."""
    if isinstance(part, Mapping) and names.keys() <= part.keys():
        arrays = [part[key] for key in names]
    elif isinstance(part, Mapping) and not len(part) == len(names) == 1:
        raise BadInputError(f"{subject} have the keys {list(part)}, but expected {list(names)}")
    elif isinstance(part, Mapping):
        arrays = list(part.values())
    elif _is_list_of_arrays(part) and (len(names) > 1 or len(part) == 1):
        arrays = list(part)
    else:
        arrays = [part]
    if len(arrays) != len(names):
        raise BadInputError(f"{subject} are {len(arrays)} arrays, but expected {len(names)}")
    return {name: as_array(array) for name, array in zip(names.values(), arrays, strict=True)}


def as_array(column: Any) -> Any:
    """Converts a tensor of Keras's back end or a table of pandas, and returns all else as it is."""
    if is_sparse(column) or isinstance(column, Sequence):
        return column
    return keras.ops.convert_to_numpy(column) if keras.ops.is_tensor(column) else np.asarray(column)


def _is_list_of_arrays(part: Any) -> bool:
    return isinstance(part, tuple | list) and all(getattr(item, "ndim", 0) for item in part)


def _is_equal(a: Any, b: Any) -> bool:
    if is_sparse(a):
        return bool(a.shape == b.shape and (a != b).nnz == 0)
    if isinstance(a, Sequence):
        return len(a) == len(b) and all(map(np.array_equal, a, b))
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == "f"))
