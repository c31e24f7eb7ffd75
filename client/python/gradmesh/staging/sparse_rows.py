"""Presents a SciPy sparse matrix as a table's column, without ever making it dense."""

import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any


def is_sparse(value: object) -> bool:
    """Tests for a sparse matrix or array of SciPy without importing SciPy, which is optional."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


class SparseRows(Sequence[Any]):
    """The rows of a matrix, each as the {"indices": ..., "values": ...} of a sparse feature."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.tocsr()

    def __len__(self) -> int:
        return int(self._matrix.shape[0])

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return SparseRows(self._matrix[rows])
        return next(iter(SparseRows(self._matrix[[rows]])))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        matrix = self._matrix
        # The values are made floats, since a binarizer may give booleans.
        values = matrix.data.astype(float)
        for begin, end in pairwise(matrix.indptr):
            yield {"indices": matrix.indices[begin:end], "values": values[begin:end]}
