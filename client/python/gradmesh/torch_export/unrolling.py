"""Lets a module that loops over a length in Python take shorter rows than its trace has unrolled.

The traced module gets its inputs padded to one length, and its outputs are cut back. That is right
if later positions do not affect earlier ones, as in a recurrent language model, which the parity
check then tests.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional

from gradmesh.torch_export.comparison.refinement import Grid
from gradmesh.torch_export.conditions import InputSizes
from gradmesh.torch_export.sizes import size_of_input
from gradmesh.torch_export.tracing.assumptions import Cause
from gradmesh.torch_export.tracing.trace import named_tensors
from gradmesh.v1.program_pb2 import Program

# An example of a few tokens is unrolled to this length, if the Program then has at most so many
# nodes.
_LEAST_TOKENS = 32
_MOST_NODES = 4000


@dataclass(frozen=True)
class Unrolling:
    # This is the line of the loop.
    place: str
    length: int
    # Maps each input that has the length to the value that pads it.
    pad_values: Mapping[str, int]
    # Maps each output to its dimensions that may be the length.
    dimensions: Mapping[str, list[int]]

    @contextmanager
    def applied(self, module: nn.Module) -> Iterator[None]:
        """Pads the module's inputs in traces, and leaves its eager runs as they are."""
        lengths: list[Any] = []

        def pad(_: nn.Module, args: Any, inputs: dict[str, Tensor]) -> Any:
            padded = {name: inputs[name] for name in self.pad_values}
            lengths[:] = [x.shape[1] for x in padded.values() if isinstance(x, FakeTensor)]
            for name, x in padded.items() if lengths else []:
                torch._check(x.shape[1] == lengths[0])  # type: ignore[no-untyped-call]
                torch._check(x.shape[1] <= self.length)  # type: ignore[no-untyped-call]
                amounts = [0, 0] * (x.ndim - 2) + [0, self.length - x.shape[1]]
                padded[name] = functional.pad(x, amounts, value=self.pad_values[name])
            return args, inputs | padded

        def cut(_: nn.Module, args: Any, returned: Any) -> Any:
            if not lengths:
                return returned
            outputs, length = dict(named_tensors(returned)), lengths[0]
            lengths.clear()
            for name, x in outputs.items():
                for dimension in self.dimensions.get(name, []):
                    if dimension < x.ndim and x.shape[dimension] == self.length:
                        outputs[name] = outputs[name].narrow(dimension, 0, length)
            return outputs

        with (
            module.register_forward_pre_hook(pad, prepend=True, with_kwargs=True),
            module.register_forward_hook(cut),
        ):
            yield


def plan_unrolling(
    program: Program, sizes: InputSizes, example: Mapping[str, Tensor]
) -> Unrolling | None:
    """Returns None unless a Python number, such as a loop's bound, excludes short rows."""
    for condition in sizes.conditions:
        names = [n for n in sizes.shapes if condition.fact.free_symbols == {size_of_input(n, 1)}]
        if condition.cause != Cause.NUMBER or not names:
            continue
        size, traced = sizes.shapes[names[0]][1], example[names[0]].shape[1]
        length = traced
        if size.is_Symbol:
            grid = Grid(sizes, sizes.example)
            allowed = grid.columns[size][grid.allowed([condition])]
            if allowed.min() == 1 or allowed.max() > 2 * traced:
                continue
            length = int(allowed.max())
        if not example[names[0]].is_floating_point():
            affordable = traced * _MOST_NODES // max(1, len(program.graph.nodes))
            length = max(length, min(_LEAST_TOKENS, affordable))
        values = program.graph.values
        pad_values = {
            value.feature: value.ignored_label
            for value in values
            if value.feature and sizes.shapes[value.feature][1:2] == (size,)
        }
        dimensions = {
            name: [d for d, n in enumerate(values[i].shape) if d and (n.symbol or n.size == traced)]
            for name, i in program.graph.outputs.items()
        }
        return Unrolling(condition.place, length, pad_values, dimensions)
    return None
