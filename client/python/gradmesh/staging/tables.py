"""Reads in-memory tables as a `Source`: pandas, Arrow, structured arrays and dicts of columns."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gradmesh.errors import BadInputError
from gradmesh.staging.source import Block, Source
from gradmesh.staging.sparse_rows import SparseRows, is_sparse

_BLOCK_ROWS = 4096
# This limit bounds the memory of a block's Python objects when rows are large, as images are.
_BLOCK_VALUES = 1 << 20
_MOST_NAMES_SHOWN = 20


class Table(Source):
    """An in-memory table. Errors name it by `field`, and count its rows from 0."""

    staged_name = "rows.arrow"

    def __init__(self, table: Any, field: str) -> None:
        self.name = field
        columns = [(str(name), column) for name, column in _columns(table, field)]
        self.names = [name for name, _ in columns]
        self._columns = dict(columns)

    def blocks(self, wanted: Collection[str]) -> Iterator[Block]:
        self._require(wanted)
        columns = {name: self._sliceable(name) for name in wanted}
        rows = self._count_rows(columns)
        row_values = sum(_size_of_row(column) for column in columns.values())
        step = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // max(1, row_values)))
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            cells = {name: _cells_of(column[start:stop]) for name, column in columns.items()}
            yield Block(range(start, stop), cells)

    def first_cell(self, name: str) -> Any:
        """Returns the first cell of a column, or None if the column is empty."""
        return next(iter(_cells_of(self._sliceable(name)[:1])), None)

    def _require(self, wanted: Collection[str]) -> None:
        for name in wanted:
            if self.names.count(name) > 1:
                raise BadInputError(f"{self.name}: several columns are named {name!r}")
            if name not in self.names:
                shown = ", ".join(map(repr, self.names[:_MOST_NAMES_SHOWN])) or "none"
                more = " and more" if len(self.names) > _MOST_NAMES_SHOWN else ""
                raise BadInputError(
                    f"{self.name}: there is no column {name!r}; there are {shown}{more}"
                )

    def _sliceable(self, name: str) -> Any:
        column = self._columns[name]
        if is_sparse(column) and column.ndim == 2:
            return SparseRows(column)
        if _is_pandas(column, "Series"):
            return column.to_numpy() if _is_numeric(column) else column.array
        if isinstance(column, pa.Array | pa.ChunkedArray) or _is_list(column):
            return column
        if hasattr(column, "__array__") and (array := np.asanyarray(column)).ndim > 0:
            return array
        raise BadInputError(
            f'{self.name}: column "{name}": expected an array or a list with an item for '
            f"each row, but found {type(column).__name__}"
        )

    def _count_rows(self, columns: Mapping[str, Any]) -> int:
        first = next(iter(columns))
        rows = len(columns[first])
        for name, column in columns.items():
            if len(column) != rows:
                raise BadInputError(
                    f'{self.name}: column "{first}" has {rows} rows, but "{name}" has {len(column)}'
                )
        if rows == 0:
            raise BadInputError(f"{self.name}: the table has no rows")
        return rows


def _cells_of(column: Any) -> Any:
    """Returns a slice of a column as a list or a NumPy array."""
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        return column if isinstance(column, np.ndarray) else list(column)
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if is_number and column.null_count == 0:
        return np.asarray(column)
    cells = column.to_pylist()
    if not isinstance(column.type, pa.FixedShapeTensorType):
        return cells
    # Arrow gives a tensor as a flat list, with its axes in the order in which they are stored.
    shape = column.type.shape
    axes = column.type.permutation or list(range(len(shape)))
    return [cell and np.reshape(cell, shape).transpose(axes) for cell in cells]


def _columns(table: Any, field: str) -> list[tuple[object, Any]]:
    if isinstance(table, Mapping) or _is_pandas(table, "DataFrame"):
        return list(table.items())
    if isinstance(table, pa.Table | pa.RecordBatch):
        return list(zip(table.column_names, table.columns, strict=True))
    if isinstance(table, np.ndarray) and table.dtype.names:
        return [(name, table[name]) for name in table.dtype.names]
    raise BadInputError(
        f'{field}: expected a path, a mapping of columns such as {{"x": x, "y": y}}, or a table of '
        f"pandas or Arrow, but found {type(table).__name__}"
    )


def _is_pandas(value: object, kind: str) -> bool:
    """Tests the type without importing pandas, which is optional."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, kind))


def _size_of_row(column: Any) -> int:
    """Estimates the number of values in a row from the column's first row."""
    first = _cells_of(column[:1])[0]
    if isinstance(first, Mapping):
        first = first.get("bytes") or first.get("array")
    # A file's bytes take far less memory than as many Python objects would.
    if isinstance(first, bytes):
        return len(first) // 16
    if hasattr(first, "getbands"):
        return int(first.width * first.height) // 16
    size = 1
    while isinstance(first, list | tuple) and first:
        size, first = size * len(first), first[0]
    return size * (first.size if isinstance(first, np.ndarray) else 1)


def _is_list(column: object) -> bool:
    return isinstance(column, Sequence) and not isinstance(column, str | bytes)


def _is_numeric(column: object) -> bool:
    dtype = getattr(column, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"
