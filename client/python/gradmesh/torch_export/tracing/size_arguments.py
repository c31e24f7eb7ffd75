"""Traces the functions that would fix a size which is passed to them, for `substitutes`.

PyTorch declares these arguments as plain integers, so no decomposition ever sees them symbolic.
Each function here returns None if its call needs no help.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def substitutes(rows: Any) -> dict[object, Callable[..., Tensor | None]]:
    """Returns the substitutes for a trace whose symbolic batch size is `rows`."""
    return {
        **dict.fromkeys((torch.diagonal, Tensor.diagonal), _diagonal),
        **dict.fromkeys((torch.diag, Tensor.diag), _diag),
        functional.one_hot: _one_hot,
        torch.linspace: _linspace,
        torch.triu_indices: partial(_triangle, rows, True),
        torch.tril_indices: partial(_triangle, rows, False),
        torch.combinations: _combinations,
    }


def _is_symbolic(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor | None:
    if not _is_symbolic(offset):
        return None
    dim, start = (dim2, offset) if offset >= 0 else (dim1, -offset)
    return input.narrow(dim, start, input.shape[dim] - start).diagonal(0, dim1, dim2)


def _diag(input: Tensor, diagonal: int = 0, **out: object) -> Tensor | None:
    view = _diagonal(input, diagonal) if input.ndim == 2 and not out else None
    return None if view is None else view.clone()


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor | None:
    if not _is_symbolic(num_classes):
        return None
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input.unsqueeze(-1), 1)


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor | None:
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_plain = options.keys() <= {"dtype", "device"} and not dtype.is_complex
    has_tensors = isinstance(start, Tensor) or isinstance(end, Tensor)
    if not (_is_symbolic(steps) and is_plain) or has_tensors:
        return None
    # The product comes before the quotient, so that whole numbers come out exactly.
    gaps = torch.full((), steps - 1, dtype=torch.float64).clamp_min(1)
    points: Tensor = torch.arange(steps, dtype=torch.float64) * (end - start) / gaps + start
    return points.to(dtype)


def _triangle(
    rows: Any, is_upper: bool, row: Any, col: Any, offset: int = 0, **options: Any
) -> Tensor | None:
    """Serves the pairs of rows. Any other size stays fixed, as a layer on its pairs needs."""
    is_of_rows = _is_symbolic(row) and row.node.expr.has(rows.node.expr)
    if not is_of_rows or offset not in (0, 1 if is_upper else -1) or row != col:
        return None
    return _pairs(row, is_upper, offset).to(options.get("dtype") or torch.int64)


def _pairs(size: int, is_upper: bool, offset: int) -> Tensor:
    ones = torch.ones(size, size, dtype=torch.int32)
    chosen = ones.triu(offset) if is_upper else ones.tril(offset)
    count = size * (size - 1 if offset else size + 1) // 2
    places = chosen.flatten().argsort(stable=True, descending=True)[torch.arange(count)]
    return torch.stack([places // size, places % size])


def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor | None:
    if r != 2 or input.ndim != 1 or not _is_symbolic(input.shape[0]):
        return None
    return input[_pairs(input.shape[0], True, int(not with_replacement)).t()]
