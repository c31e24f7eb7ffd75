"""Rewrites slices and reshapes whose traced shapes would be right only for the example's sizes.

`substitutes` calls these functions while tracing. Each returns None if the call needs no change.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from gradmesh.torch_export.sizes import expression_of, in_example, quotient

_min: Callable[[int, int], int] = torch.sym_min
_max: Callable[[int, int], int] = torch.sym_max


def truncate(x: Tensor, index: object) -> Tensor | None:
    """Clamps slice bounds symbolically.

    If the example is shorter than 8, tracing would assume that `x[:, :8]` never cuts anything off.
    """
    items: list[Any] = list(index) if isinstance(index, tuple) else [index]
    if not all(item is ... or item is None or type(item) in (slice, int) for item in items):
        return None
    is_changed = False
    for position, item in enumerate(items):
        if not isinstance(item, slice):
            continue
        before, after = items[:position], items[position:]
        is_from_end = ... in before
        dimension = after.count(None) - len(after) if is_from_end else position - before.count(None)
        size: Any = x.shape[dimension]
        if type(size) is int or in_example(size) is None:
            continue
        if isinstance(item.stop, int) and item.stop > in_example(size):
            items[position] = slice(item.start, _min(item.stop, size), item.step)
        elif isinstance(item.start, int) and -item.start > in_example(size):
            items[position] = slice(_max(size + item.start, 0), item.stop, item.step)
        is_changed |= items[position] is not item
    return x[tuple(items)] if is_changed else None


def reshape_by_rows(rows: int, *args: Any, **by_name: object) -> Tensor | None:
    """Replaces a reshape's -1 by a multiple of the batch size.

    Traced as written, `x.view(-1, 784)` has B*T/784 rows, which could mix the elements of different
    samples.
    """
    if by_name:
        return None
    x: Tensor = args[0]
    shape = list(args[1] if len(args) == 2 and isinstance(args[1], tuple | list) else args[1:])
    given = [size for size in shape if not (isinstance(size, int) and size == -1)]
    if len(given) != len(shape) - 1 or not all(type(n) in (int, torch.SymInt) for n in given):
        return None
    total, divisor = prod(x.shape), prod(given)
    if (
        not expression_of(total).has(expression_of(rows))
        or expression_of(divisor).has(expression_of(rows))
        or quotient(expression_of(total), expression_of(divisor)) is not None
        or not (in_example(total) and in_example(divisor))
    ):
        return None
    entries, remainder = divmod(in_example(total), in_example(rows) * in_example(divisor))
    if remainder:
        return None
    size = rows if entries == 1 else rows * (total // rows // divisor)
    return x.reshape([size if isinstance(n, int) and n == -1 else n for n in shape])
