"""Reads and writes the Arrow files in which the client and the engine exchange rows.

A file is a sequence of Arrow IPC streams, and a new stream starts wherever the column types change.
The first two columns hold each row's line number and its error, if any. The engine's side is in
worker/data/formats/staged_rows.h.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from gradmesh.staging.source import Block

_LINE_COLUMN = "gradmesh.line"
_ERROR_COLUMN = "gradmesh.fault"
_INT64 = range(-(2**63), 2**63)


def read_blocks(path: Path) -> Iterator[Block]:
    with pa.OSFile(bytes(path)) as file:
        while file.tell() < file.size():
            for batch in pa.ipc.open_stream(file):
                lines, row_errors, *columns = batch.columns
                yield Block(
                    lines.to_pylist(),
                    dict(zip(batch.schema.names[2:], columns, strict=True)),
                    {row: error for row, error in enumerate(row_errors.to_pylist()) if error},
                    batch.schema.metadata,
                )


def texts_in(path: Path, names: Collection[str]) -> Iterator[str]:
    """Yields the cells of these columns that are text. A file of another format has none."""
    with suppress(pa.ArrowInvalid):
        for block in read_blocks(path):
            for name in block.columns.keys() & names:
                if not pa.types.is_binary(block.columns[name].type):
                    cells = block.columns[name].to_pylist()
                    yield from (cell for cell in cells if isinstance(cell, str))


def write_blocks(blocks: Iterable[Block], path: Path) -> None:
    """Writes the blocks. A column is an Arrow or NumPy array, or a list of plain values."""
    with pa.OSFile(bytes(path), "wb") as file:
        for schema, batches in groupby(map(_batch, blocks), lambda batch: batch.schema):
            with pa.ipc.new_stream(file, schema) as stream:
                for batch in batches:
                    stream.write_batch(batch)


def _batch(block: Block) -> pa.RecordBatch:
    rows = range(len(block.lines))
    row_errors = (
        _array([block.row_errors.get(row) for row in rows])
        if block.row_errors
        else pa.nulls(len(rows))
    )
    arrays = [pa.array(block.lines, pa.int64()), row_errors, *map(_array, block.columns.values())]
    fields = [
        pa.field(name, array.type, metadata={"tokens": ""} if name in block.token_columns else None)
        for name, array in zip([_LINE_COLUMN, _ERROR_COLUMN, *block.columns], arrays, strict=True)
    ]
    return pa.record_batch(arrays, schema=pa.schema(fields, block.file_metadata))


def _array(cells: Any) -> pa.Array:
    """Converts a column to Arrow, and keeps each cell's type.

    Arrow's own inference would turn integers into floats when a column has both, and would reject
    other mixtures. Here such a column becomes a union.
    """
    if isinstance(cells, pa.Array):
        return cells
    if isinstance(cells, np.ndarray):
        return _tensors(cells)
    kinds = set(map(type, cells)) - {NoneType}
    if len(kinds) > 1:
        return _union(cells)
    if kinds == {list}:
        offsets = np.cumsum([0, *(len(cell or ()) for cell in cells)], dtype=np.int32)
        items = _array([item for cell in cells for item in cell or ()])
        return pa.ListArray.from_arrays(offsets, items, mask=_nulls(cells))
    if kinds == {dict} and (names := sorted({name for cell in cells for name in cell or ()})):
        members = [_array([(cell or {}).get(name) for cell in cells]) for name in names]
        return pa.StructArray.from_arrays(members, names, mask=_nulls(cells))
    try:
        return pa.array(cells)
    except OverflowError:
        # An integer beyond 64 bits keeps all its digits as text.
        return _array([cell if cell is None or cell in _INT64 else str(cell) for cell in cells])


def _tensors(cells: np.ndarray[Any, Any]) -> pa.Array:
    """Converts a NumPy array, with one level of nested lists for each axis after the first."""
    if cells.ndim == 1:
        return pa.array(cells.astype(cells.dtype.newbyteorder("="), copy=False))
    rows, length, *inner = cells.shape
    offsets = np.arange(rows + 1, dtype=np.int32) * length
    return pa.ListArray.from_arrays(offsets, _tensors(cells.reshape(rows * length, *inner)))


def _union(cells: Sequence[Any]) -> pa.Array:
    by_kind: dict[type, list[Any]] = {type(cell): [] for cell in cells}
    codes = {kind: code for code, kind in enumerate(by_kind)}
    offsets = []
    for cell in cells:
        offsets.append(len(by_kind[type(cell)]))
        by_kind[type(cell)].append(cell)
    return pa.UnionArray.from_dense(
        pa.array([codes[type(cell)] for cell in cells], pa.int8()),
        pa.array(offsets, pa.int32()),
        [_array(alike) for alike in by_kind.values()],
    )


def _nulls(cells: Sequence[Any]) -> pa.Array:
    return pa.array([cell is None for cell in cells])
