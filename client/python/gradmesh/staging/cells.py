"""Validates the cells of an in-memory table, and converts them to plain Python values.

A plain value is None, a number, a string, or a list or dict of plain values. `rows_file` can write
any of them as Arrow.
"""

import datetime
import math
import reprlib
import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from gradmesh.staging.source import Block


class BadCellError(Exception):
    """A cell is invalid. The message has the cause, and the caller adds the row and column."""


def plain_column(block: Block, name: str, may_be_missing: bool) -> Any:
    """Returns a column as a list of plain values, or as an array if all are finite numbers.

    A bad cell becomes None, and its row is marked as bad in `block`.
    """
    cells = block.columns[name]
    if _is_finite_array(cells):
        return cells
    if isinstance(cells, pa.Array):
        cells = cells.to_pylist()
    values: list[Any] = [None] * len(cells)
    for row, cell in enumerate(cells):
        try:
            values[row] = plain(cell, may_be_missing)
        except BadCellError as error:
            block.reject(row, name, error)
    return values


def plain(cell: Any, may_be_missing: bool) -> Any:
    """Converts one cell, or raises BadCellError. Floats are widened exactly to float64."""
    if type(cell) is int:
        return cell
    if is_missing(cell):
        if may_be_missing:
            return None
        found = "no value" if cell is None else cell
        raise BadCellError(f"found {found}, but this feature has no rule for a missing value")
    if isinstance(cell, str | bytes):
        return _text(cell)
    if isinstance(cell, float | np.floating | Decimal):
        if math.isinf(cell):
            raise BadCellError(f"found {cell}, but expected a finite number")
        return float(cell)
    if isinstance(cell, int | np.integer | np.bool):
        return bool(cell) if isinstance(cell, bool | np.bool) else int(cell)
    if isinstance(cell, datetime.date | datetime.time | np.datetime64):
        return str(cell)
    if isinstance(cell, Mapping):
        return {str(key): plain(item, may_be_missing) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [plain(item, may_be_missing) for item in cell]
    if hasattr(cell, "__array__") and not isinstance(cell, np.generic):
        array = np.asanyarray(cell)
        return array.tolist() if _is_finite_array(array) else plain(array.tolist(), may_be_missing)
    raise BadCellError(f"found {reprlib.repr(cell)}, but expected a number, text or a list")


def is_missing(cell: Any) -> bool:
    if isinstance(cell, float | np.floating | Decimal):
        return math.isnan(cell)
    if isinstance(cell, np.datetime64):
        return bool(np.isnat(cell))
    if cell is None or cell is np.ma.masked:
        return True
    pandas = sys.modules.get("pandas")
    return pandas is not None and (cell is pandas.NA or cell is pandas.NaT)


def _text(cell: str | bytes) -> str:
    try:
        return (cell if isinstance(cell, bytes) else cell.encode()).decode()
    except UnicodeError:
        raise BadCellError(f"found {reprlib.repr(cell)}, which is not UTF-8 text") from None


def _is_finite_array(cells: Any) -> bool:
    """Returns whether `cells` can skip the check of each cell.

    Masked arrays and arrays of long doubles cannot.
    """
    if type(cells) not in (np.ndarray, np.memmap) or cells.dtype.itemsize > 8:
        return False
    return cells.dtype.kind in "biuf" and bool(np.isfinite(cells).all())
