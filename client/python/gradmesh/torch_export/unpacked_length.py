"""Settles how many steps pad_packed_sequence returns if it is given no `total_length`.

PyTorch returns as many as the longest row has, and a Program as many as were packed. The two agree
for a batch that is padded to its longest row. A Program checks that in each step, unless its
results do not depend on padding.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradmesh.torch_export.custom_operators import declare
from gradmesh.v1.program_pb2 import Program

_NAME = "pad_packed_sequence"
_RULE = (
    "each step must be used by a row of the batch, since the model depends on the padded length; "
    "pass total_length, or give the rows without padding"
)

declare("check_range", "Tensor", lambda x, *_: torch.empty_like(x))


def checked_mask(mask: Tensor) -> Tensor:
    """Returns `mask`, [B, T], by way of a check that the longest row has T steps."""
    rows = torch.ops.gradmesh.check_range(mask.any(0).long(), 1, 1, _NAME, _RULE)
    return mask.logical_and(rows)


def drop_needless_checks(program: Program) -> None:
    """Disconnects the checks of lengths whose padding has been measured to have no effect."""
    graph = program.graph
    if not graph.ignores_padding:
        return
    measured = {x.shape[1].symbol for x in graph.values if x.feature and len(x.shape) > 1}
    needless = set()
    for node in graph.nodes:
        if node.op == "gradmesh.check_range" and node.arguments[3].text == _NAME:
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
        self._lengths = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]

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
