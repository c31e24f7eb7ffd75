"""Unrolls the loop with which hand-written mixtures of experts skip the experts that got no token.

    for expert in (mask.sum((-1, -2)) > 0).nonzero():  # mask is [experts, choices, tokens]

A trace cannot know the length of that loop, so it runs the body for every expert. An expert with no
token then computes on empty tensors and adds nothing, as `parity_check` confirms on small batches.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from gradmesh.torch_export.tracing.branch_points import traced_node

# These calls may lie between `nonzero` and the loop.
_RESHAPING = ("flatten", "getitem", "reshape", "select", "squeeze", "view")


def _name(node: object) -> str:
    return getattr(node.target, "__name__", "").split(".")[0] if isinstance(node, fx.Node) else ""


def _count_experts(x: Tensor) -> int | None:
    """Returns the number of all experts, if `x` lists those that got a token."""
    if x.dim() == 0 or isinstance(x.shape[0], int):
        return None
    node: Any = traced_node(x)
    while _name(node) in _RESHAPING:
        node = node.args[0]
    if _name(node) not in ("nonzero", "nonzero_numpy"):
        return None
    test = node.args[0]
    if _name(test) not in ("gt", "greater") or test.args[1] != 0 or _name(test.args[0]) != "sum":
        return None
    mask, totals = test.args[0].args[0].meta["val"], test.meta["val"]
    summed = {dim % 3 for dim in test.args[0].args[1]} if len(test.args[0].args) > 1 else set()
    is_mask = (
        mask.dim() == 3
        and summed == {1, 2}
        and totals.dim() == 1
        and isinstance(totals.shape[0], int)
    )
    return totals.shape[0] if is_mask else None


class _Number(int):
    """Stands for a scalar tensor. A real tensor would not give its value to Python in a trace."""

    def item(self) -> int:
        return int(self)


class _Vector(list[_Number]):
    """Stands for a tensor of the shape [1], and keeps that dimension as an index does."""

    def item(self) -> int:
        return int(self[0])

    __index__ = __int__ = item

    def __eq__(self, other: object) -> bool:
        return self[0] == other

    def __ne__(self, other: object) -> bool:
        return self[0] != other


def _unbind(x: Tensor, dim: int = 0) -> list[_Number] | list[_Vector] | None:
    """A loop over a tensor starts with this call."""
    if dim != 0 or x.dim() > 2 or (count := _count_experts(x)) is None:
        return None
    numbers = list(map(_Number, range(count)))
    return numbers if x.dim() == 1 else [_Vector([number]) for number in numbers]


def _to_list(x: Tensor) -> list[int] | None:
    count = _count_experts(x) if x.dim() == 1 else None
    return None if count is None else list(range(count))


def _assign_group(x: Tensor, index: object, value: object) -> Tensor | None:
    """Serves `x[start:end] = value`, where one expert's group of sorted tokens has those bounds."""
    if not (isinstance(index, slice) and isinstance(value, Tensor) and value.dim() == x.dim()):
        return None
    if index.step is not None or not free_unbacked_symbols(value.shape[0]):
        return None
    return x.copy_(x.slice_scatter(value.to(x.dtype), 0, index.start, index.stop))


SUBSTITUTES: dict[object, Callable[..., Any]] = {
    Tensor.unbind: _unbind,
    Tensor.tolist: _to_list,
    Tensor.__setitem__: _assign_group,
}
