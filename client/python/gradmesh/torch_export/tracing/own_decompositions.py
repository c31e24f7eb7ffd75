"""Holds our own decompositions of ATen operators, which `decompositions` tries before PyTorch's.

PyTorch has none for these calls, or one that depends on the strides or the batch size of the trace.
Each function takes its operator's arguments, and returns NotImplemented if it does not apply.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import combinations, pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gradmesh.torch_export.tracing.normalization import batch_norm, instance_norm

_NONE, _MEAN, _SUM = 0, 1, 2


def exact_quotient(size: Any, divisor: Any) -> Any:
    """Returns size / divisor for traced sizes, or None unless it is exact at all sizes."""
    result = size // divisor
    return result if _is_same(result * divisor, size) else None


def _is_same(first: Any, second: Any) -> bool:
    difference = first - second
    if isinstance(difference, torch.SymInt):
        return bool(difference.node.expr.expand() == 0)
    return bool(difference == 0)


def _arange(*bounds: Any, **options: Any) -> Any:
    """Counts the elements of a range with a dynamic step, which tracing does not simplify."""
    are_sizes = all(isinstance(each, int | torch.SymInt) for each in bounds)
    if len(bounds) != 3 or not are_sizes or not isinstance(bounds[2], torch.SymInt):
        return NotImplemented
    start, end, step = bounds
    if not statically_known_true(step > 0):
        return NotImplemented
    for extra in (0, 1):
        if (count := exact_quotient(end - start - extra, step)) is not None:
            return torch.arange(count + extra, **options) * step + start
    return NotImplemented


def _as_strided(
    x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Any:
    """Selects by index the elements that the view has in the trace, whatever a rank's strides are.

    As many dimensions as possible are passed through, so that rows stay apart. The others must be
    dense, and are flattened. A view that reaches beyond them fails when its indices are used.
    """
    offset = 0 if storage_offset is None else storage_offset - x.storage_offset()
    long = [d for d in range(x.ndim) if not _is_same(x.shape[d], 1)]
    long.sort(key=lambda d: -_hint(x.stride(d)))
    alike = {
        d: new
        for new in reversed(range(len(size)))
        for d in long
        if _is_same(size[new], x.shape[d]) and _is_same(stride[new], x.stride(d))
    }
    for kept in (c for n in range(len(alike), -1, -1) for c in combinations(alike, n)):
        merged = [d for d in long if d not in kept]
        made = [new for new in range(len(size)) if new not in map(alike.get, kept)]
        unit = x.stride(merged[-1]) if merged else 1
        is_dense = all(
            _is_same(x.stride(outer), x.stride(inner) * x.shape[inner])
            for outer, inner in pairwise(merged)
        )
        if not is_dense or _is_same(unit, 0):
            continue
        steps = [0 if _is_same(size[new], 1) else exact_quotient(stride[new], unit) for new in made]
        start = exact_quotient(offset, unit)
        if start is None or any(step is None for step in steps):
            continue
        index = torch.full([], start, dtype=torch.int64)
        for new, step in zip(made, steps, strict=True):
            index = index.unsqueeze(-1) + torch.arange(size[new]) * step
        leading = [x.shape[d] for d in kept]
        flat = x.permute(*kept, *merged, *(d for d in range(x.ndim) if d not in long))
        flat = flat.reshape(*leading, prod(x.shape[d] for d in merged))
        picked = flat.index_select(-1, index.flatten()).reshape([*leading, *index.shape])
        order = [*map(alike.get, kept), *made]
        return picked.permute([order.index(new) for new in range(len(size))])
    return NotImplemented


def _hint(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """Spells out the reduction, so that a mean can be taken over the global batch."""
    frames, labels = torch.as_tensor(input_lengths), torch.as_tensor(target_lengths)
    losses = torch.ctc_loss(log_probs, targets, frames, labels, blank, _NONE, zero_infinity)
    if reduction == _MEAN:
        return (losses / labels.reshape(losses.shape).clamp_min(1)).mean()
    return losses.sum() if reduction == _SUM else losses


def _solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    """Makes `b` a stack of matrices, since a rank would guess from its sizes what `b` holds."""
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and all(map(_is_same, b.shape, a.shape)))
    b = b.unsqueeze(-1) if is_vector else b
    x: Tensor = torch.linalg.solve(a, b[(None,) * (a.ndim - b.ndim)], left=left)
    return x.squeeze(-1) if is_vector else x


def _max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *_: object) -> Tensor:
    leading = x.shape[: -len(size)]
    flat = x.new_zeros(*leading, prod(size))
    flat = flat.scatter(-1, indices.flatten(-len(size)), x.flatten(-len(size)))
    return flat.reshape(*leading, *size)


def _bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = torch.einsum("...i,oij,...j->...o", first, weight, second)
    return y if bias is None else y + bias


def _addbmm(x: Tensor, first: Tensor, second: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(
        x, first.transpose(0, 1).flatten(1), second.flatten(0, 1), beta=beta, alpha=alpha
    )


def _fill_diagonal(x: Tensor, number: Any, wrap: bool = False) -> Any:
    if x.ndim != 2 or wrap:
        return NotImplemented
    return x.masked_fill_(torch.arange(x.shape[0])[:, None] == torch.arange(x.shape[1]), number)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


def _take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return x.flatten().gather(0, indices.flatten())
    x, indices = x.movedim(dim, -1), indices.movedim(dim, -1)
    leading = torch.broadcast_shapes(x.shape[:-1], indices.shape[:-1])  # type: ignore[no-untyped-call]
    indices = indices.where(indices >= 0, indices + x.shape[-1])
    return x.expand(*leading, -1).gather(-1, indices.expand(*leading, -1)).movedim(-1, dim)


def _kron(first: Tensor, second: Tensor) -> Tensor:
    first, second = (x[(None,) * (max(first.ndim, second.ndim) - x.ndim)] for x in (first, second))
    outer = first[(slice(None), None) * first.ndim] * second[(None, slice(None)) * second.ndim]
    return outer.reshape([m * n for m, n in zip(first.shape, second.shape, strict=True)])


def _covariance(
    x: Tensor, *, correction: int = 1, fweights: object = None, aweights: object = None
) -> Any:
    if fweights is not None or aweights is not None:
        return NotImplemented
    centered = torch.atleast_2d(x - x.mean(-1, keepdim=True))  # type: ignore[no-untyped-call]
    return (centered @ centered.mH / (x.shape[-1] - correction)).squeeze()


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    losses: Tensor = torch.ops.aten.multilabel_margin_loss(x, target, _NONE)
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def _view_as_complex(x: Tensor) -> Tensor:
    """A rank's tensor may have strides that rule out the view."""
    return torch.complex(x[..., 0], x[..., 1])


# The keys are the names of operators, and cover all their overloads.
OWN_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "addbmm": _addbmm,
    "arange": _arange,
    "as_strided": _as_strided,
    "batch_norm": batch_norm,
    "bilinear": _bilinear,
    "cov": _covariance,
    "ctc_loss": _ctc_loss,
    "fill_diagonal_": _fill_diagonal,
    "instance_norm": instance_norm,
    "kron": _kron,
    "linalg_multi_dot": partial(reduce, torch.matmul),
    "linalg_solve": _solve,
    "max_unpool2d": _max_unpool,
    "max_unpool3d": _max_unpool,
    "multilabel_margin_loss": _multilabel_margin_loss,
    "put": _put,
    "take_along_dim": _take_along_dim,
    "view_as_complex": _view_as_complex,
}
