"""Checks the lengths of packed sequences while a Program runs.

Without `total_length`, PyTorch's pad_packed_sequence returns as many steps as the longest row has,
and a Program as many as were packed. The two agree for a batch that is padded to its longest row.
A Program checks that in each step, unless its results do not depend on padding.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradmesh.torch_export.tracing.custom_operators import declare
from gradmesh.v1.program_pb2 import Program

_PACKING, _UNPACKING = "pack_padded_sequence", "pad_packed_sequence"

declare("check_range", "Tensor", lambda x, *_: torch.empty_like(x))


def checked_lengths(lengths: Tensor, steps: int) -> Tensor:
    rule = f"each length for {_PACKING} must be from 1 to the number of steps"
    checked: Tensor = torch.ops.gradmesh.check_range(lengths, 1, steps, _PACKING, rule)
    return checked


def checked_mask(mask: Tensor) -> Tensor:
    """Returns `mask`, [B, T], by way of a check that the longest row has T steps."""
    rule = (
        f"some row must be as long as its batch, since the model depends on how many steps "
        f"{_UNPACKING} returns; give that total_length, or store the rows without padding"
    )
    is_used = torch.ops.gradmesh.check_range(mask.any(0).long(), 1, 1, _UNPACKING, rule)
    return mask.logical_and(is_used)


def check_range(x: Tensor, smallest: int, largest: int, name: str, rule: str) -> Tensor:
    """Computes gradmesh.check_range for `evaluator`, as far as PyTorch makes the same check."""
    if name == _PACKING and not x.is_meta and ((x < smallest) | (x > largest)).any():
        raise ValueError(rule)
    return x


def drop_needless_checks(program: Program) -> None:
    """Disconnects the checks of lengths whose padding has been measured to have no effect."""
    graph = program.graph
    if not graph.ignores_padding:
        return
    measured = {x.shape[1].symbol for x in graph.values if x.feature and len(x.shape) > 1}
    needless = set()
    for node in graph.nodes:
        if node.op == "gradmesh.check_range" and node.arguments[3].text == _UNPACKING:
            symbols = set(re.findall(r"[A-Z]\w*", graph.values[node.results[0]].shape[0].symbol))
            if symbols and symbols <= measured:
                needless.add(node.results[0])
        elif node.op == "aten.logical_and.default" and node.arguments[1].value in needless:
            node.arguments[1].value = node.arguments[0].value


class UnpackingAllSteps(TorchFunctionMode):
    """Makes the eager module unpack as many steps as a Program does, for comparing the two."""

    def __init__(self) -> None:
        super().__init__()
        # The keys are the `batch_sizes` of packed sequences.
        self._lengths: Any = WeakIdKeyDictionary()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch._pad_packed_sequence:
            args = [*args[:-1], max(args[-1], self._lengths.get(args[1], 0))]
        result = func(*args, **kwargs or {})
        if func is torch._pack_padded_sequence:
            self._lengths[result[1]] = args[0].shape[1 if args[2] else 0]
        return result
