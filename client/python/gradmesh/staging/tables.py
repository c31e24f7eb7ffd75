"""Tables in memory: mappings of columns, and those of pandas and Arrow."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradmesh.errors import BadInputError
from gradmesh.staging.source import BLOCK_ROWS, Block, Origin, Source

# Bounds the memory that the Python objects of a block take, where rows are as large as images.
_BLOCK_VALUES = 1 << 20


class Table(Source):
    def __init__(self, table: Any, field: str) -> None:
        self.origin = Origin(field, has_lines=False)
        columns = [(str(name), column) for name, column in _columns(table, field)]
        self.names = [name for name, _ in columns]
        self._columns = dict(columns)

    def blocks(self, wanted: Collection[str]) -> Iterator[Block]:
        self.origin.require(wanted, self.names)
        columns = {name: self._sliceable(name) for name in wanted}
        rows = self._count_rows(columns)
        row_values = sum(c[0].size if _is_numeric(c) else 1 for c in columns.values())
        step = max(1, min(BLOCK_ROWS, _BLOCK_VALUES // max(1, row_values)))
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            cells = {name: cells_of(column[start:stop]) for name, column in columns.items()}
            yield Block(range(start + 1, stop + 1), cells)

    def _sliceable(self, name: str) -> Any:
        column = self._columns[name]
        if _is_a(column, "pandas", "Series"):
            return column.to_numpy() if _is_numeric(column) else column.array
        if _is_a(column, "pyarrow", "Array", "ChunkedArray") or _is_list(column):
            return column
        if hasattr(column, "__array__") and (array := np.asanyarray(column)).ndim > 0:
            return array
        raise BadInputError(
            f'{self.origin.name}: column "{name}": expected an array or a list with an item for '
            f"each row, but found {type(column).__name__}"
        )

    def _count_rows(self, columns: Mapping[str, Any]) -> int:
        first = next(iter(columns))
        rows = len(columns[first])
        for name, column in columns.items():
            if len(column) != rows:
                raise BadInputError(
                    f'{self.origin.name}: column "{first}" has {rows} rows, '
                    f'but "{name}" has {len(column)}'
                )
        if rows == 0:
            raise BadInputError(f"{self.origin.name}: the table has no rows")
        return rows


def cells_of(column: Any) -> Any:
    """A list or a NumPy array."""
    if not _is_a(column, "pyarrow", "Array", "ChunkedArray"):
        return column if isinstance(column, np.ndarray) else list(column)
    cells = column.to_pylist()
    if not _is_a(column.type, "pyarrow", "FixedShapeTensorType"):
        return cells
    # Arrow gives a tensor as a flat list, with its axes in the order in which they are stored.
    shape = column.type.shape
    axes = column.type.permutation or list(range(len(shape)))
    return [cell and np.reshape(cell, shape).transpose(axes) for cell in cells]


def _columns(table: Any, field: str) -> list[tuple[object, Any]]:
    if isinstance(table, Mapping) or _is_a(table, "pandas", "DataFrame"):
        return list(table.items())
    if _is_a(table, "pyarrow", "Table", "RecordBatch"):
        return list(zip(table.column_names, table.columns, strict=True))
    if isinstance(table, np.ndarray) and table.dtype.names:
        return [(name, table[name]) for name in table.dtype.names]
    raise BadInputError(
        f'{field}: expected a path, a mapping of columns such as {{"x": x, "y": y}}, or a table of '
        f"pandas or Arrow, but found {type(table).__name__}"
    )


def _is_a(value: object, module: str, *types: str) -> bool:
    """Imports nothing: a value cannot come from a library that nobody has imported."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, t) for t in types))


def _is_list(column: object) -> bool:
    return isinstance(column, Sequence) and not isinstance(column, str | bytes)


def _is_numeric(column: object) -> bool:
    dtype = getattr(column, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"
