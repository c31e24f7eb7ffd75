"""Unrolls the loop with which hand-written mixtures of experts skip the experts that got no token.

    for expert in (mask.sum((-1, -2)) > 0).nonzero():  # mask is [experts, choices, tokens]

A trace cannot know the length of that loop, so it runs the body for every expert. An expert with no
token then computes on empty tensors and adds nothing, as `parity_check` confirms on small batches.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor

# These calls may lie between `nonzero` and the loop.
_RESHAPING = ("flatten", "getitem", "reshape", "select", "squeeze", "view")


def _name(node: object) -> str:
    return getattr(node.target, "__name__", "").split(".")[0] if isinstance(node, fx.Node) else ""


def _count_experts(x: Tensor) -> int | None:
    """Returns the number of all experts, if `x` lists those that got a token."""
    mode = proxy_tensor.get_proxy_mode()
    if mode is None or x.dim() == 0 or isinstance(x.shape[0], int):
        return None
    slot = proxy_tensor.get_proxy_slot(x, mode.tracer, None)
    node: Any = slot.proxy.node if slot else None
    while _name(node) in _RESHAPING:
        node = node.args[0]
    if _name(node) not in ("nonzero", "nonzero_numpy"):
        return None
    test = node.args[0]
    if _name(test) not in ("gt", "greater") or test.args[1] != 0 or _name(test.args[0]) != "sum":
        return None
    mask, totals = test.args[0].args[0].meta["val"], test.meta["val"]
    is_mask = mask.dim() == 3 and totals.dim() == 1 and isinstance(totals.shape[0], int)
    return totals.shape[0] if is_mask else None


def _unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...] | None:
    """A loop over a tensor starts with this call."""
    if dim != 0 or (count := _count_experts(x)) is None:
        return None
    return tuple(torch.tensor(number).reshape(x.shape[1:]) for number in range(count))


def _to_list(x: Tensor) -> list[int] | None:
    count = _count_experts(x) if x.dim() == 1 else None
    return None if count is None else list(range(count))


SUBSTITUTES: dict[object, Callable[..., Any]] = {Tensor.unbind: _unbind, Tensor.tolist: _to_list}
