"""Finds the results that rounding alone can change, which the parity check must not compare.

A tie in a top-k, or a batch norm over nearly equal values, turns a difference in the last bit into
a large one. The Program then disagrees with itself when its inputs move by about as much.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gradmesh.torch_export.comparison.differences import find_difference
from gradmesh.torch_export.comparison.evaluator import Results

# This is the rounding error of a deep float32 model, and far below the parity check's tolerance.
_RELATIVE_NOISE = 2**-18
_TRIALS = 4
# Larger tensors get no noise, since that would copy them.
_LARGEST_COPY = 1 << 20

type _Tensors = Mapping[str, Tensor]


def without_unstable_results(
    run: Callable[[_Tensors, _Tensors], Results],
    variables: _Tensors,
    inputs: _Tensors,
    got: Results,
    want: Results,
) -> tuple[Results, Results]:
    """Removes the unstable outputs and updates from the Program's `got` and the module's `want`.

    `run` evaluates the Program on variables and inputs.
    """
    random = torch.Generator().manual_seed(0)
    outputs, updates = dict(want.outputs), dict(got.updates)
    for _ in range(_TRIALS):
        moved = run(_with_noise(variables, random), _with_noise(inputs, random))
        for name in outputs.keys() & got.outputs.keys():
            if find_difference(moved, replace(got, outputs={name: got.outputs[name]}, updates={})):
                del outputs[name]
        for name in list(updates):
            only = replace(moved, updates={name: moved.updates.get(name, updates[name])})
            if find_difference(only, replace(got, outputs={}, updates={name: updates[name]})):
                del updates[name]
    return replace(got, updates=updates), replace(want, outputs=outputs)


def _with_noise(tensors: _Tensors, random: torch.Generator) -> _Tensors:
    def moved(x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.is_meta or x.numel() > _LARGEST_COPY:
            return x
        noise = torch.randn(x.shape, generator=random, device="cpu") * _RELATIVE_NOISE
        # Whole numbers, such as a mask or a label, are exact on both sides.
        return x.where(x == x.round(), x * (1 + noise))

    return {name: moved(x) for name, x in tensors.items()}
