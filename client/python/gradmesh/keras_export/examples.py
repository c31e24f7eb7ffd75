"""Reads a few rows of the user's table, which show the shapes and types of the model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradmesh.job_file import as_list, is_path
from gradmesh.staging.feature_inference import infer_features
from gradmesh.staging.tables import Table

_ROWS_READ = 256
# This size stands in for one that the model leaves open, if there is no row to take it from.
_OPEN_SIZE = 32

type Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Column:
    """Some rows of one feature. `shape` is that of a row, with None for each size that may vary."""

    rows: NDArray[Any]
    shape: Shape

    @classmethod
    def synthetic(cls, shape: Shape, dtype: str) -> "Column":
        """Returns numbers from 0 up to 2, which are valid ids, classes and measurements."""
        sizes = [size or _OPEN_SIZE for size in shape]
        return cls(np.random.default_rng(0).uniform(0, 2, (8, *sizes)).astype(dtype), shape)

    @property
    def feature(self) -> dict[str, Any]:
        is_id = self.rows.dtype.kind in "iu" and self.rows.min() >= 0
        return {"id" if is_id else "number": {}}

    def batch(self, rows: int) -> NDArray[Any]:
        return self.rows[np.arange(rows) % len(self.rows)]


class Examples:
    """The columns of `from_keras`'s `example`, or else of the first training table in memory."""

    def __init__(self, example: Any, data: Mapping[str, Any]) -> None:
        self.declared: Mapping[str, Any] = data.get("features") or {}
        self._is_given = example is not None
        tables = [part for part in as_list(data.get("train")) if not is_path(part)]
        self._table: Table | None = None
        if self._is_given or tables:
            field = "example" if self._is_given else "data.train"
            table = example if self._is_given else tables[0]
            self._table = table if isinstance(table, Table) else Table(table, field)
        # These are the features that the data may have, including those that have no example.
        self.names = self._table.names if self._table else []
        if not self._is_given:
            self.names = list(dict.fromkeys([*self.names, *self.declared]))

    def column(self, name: str) -> Column | None:
        """Returns None if the table does not show the feature's tensors.

        A row's first axis may vary, as the time axis of a sequence does, but not that of an image.
        """
        if self._table is None or name not in self._table.names:
            return None
        if not (self._is_given or self.has_plain_numbers(name)):
            return None
        cells = next(self._table.blocks([name])).columns[name][:_ROWS_READ]
        try:
            rows = [np.asarray(cell) for cell in cells]
        except ValueError:
            return None
        rows = [row for row in rows if row.size and row.dtype.kind in "biuf"]
        if not rows:
            return None
        [kind] = infer_features((), {}, {"label": name}, self._table).values()
        dtype = "float32" if kind == "number" else "bool" if rows[0].dtype == bool else "int64"
        longest = max(rows, key=np.size).shape
        is_open = len(longest) in (1, 2) or any(row.shape != longest for row in rows)
        shape = (None, *longest[1:]) if is_open and longest[:1] > (1,) else longest
        return Column(np.stack([np.resize(row, longest) for row in rows]).astype(dtype), shape)

    def has_plain_numbers(self, name: str) -> bool:
        """Returns whether a feature gives the model the numbers of its column as they are."""
        return self.declared.get(name) in (None, "number", "id", {"number": {}}, {"id": {}})
