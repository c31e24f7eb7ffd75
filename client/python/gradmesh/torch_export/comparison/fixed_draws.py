"""Replaces random draws by fixed numbers, so that `parity_check` can compare modules that draw.

`evaluator` takes `fixed_numbers` for each gradmesh.random. `eager` computes each of PyTorch's
random operators from the same numbers, with that operator's translation in `draws`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from gradmesh.torch_export.conversion.draws import TRANSLATIONS
from gradmesh.torch_export.conversion.graph import Graph, Value
from gradmesh.torch_export.conversion.operators import Call

# Multiples of the square roots of primes spread evenly between 0 and 1.
_PRIMES = (2, 3, 7, 11, 13, 17, 19, 23, 29, 31)
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# A module that seeds PyTorch's generator replaces this seed.
_UNUSUAL_SEED = 0x5EED_0F_7E57


def fixed_numbers(
    distribution: str, size: Sequence[int], rows: int, device: torch.device
) -> Tensor:
    """Returns numbers that follow from each element's indices, and from the batch's size `rows`.

    Padding therefore changes none of them, and a module that draws once and keeps the result is
    found out at another batch size. For two rows the first number is high, so that stochastic depth
    and layer drop hide no layer from the comparison.
    """
    start = 0.9 + (rows - 2) * _GOLDEN_RATIO + (distribution == "normal") / 3
    total = torch.full((), start, dtype=torch.float64, device=device)
    for dimension, length in enumerate(size):
        indices = torch.arange(length, dtype=torch.float64, device=device)
        total = total.unsqueeze(-1) + indices * math.sqrt(_PRIMES[dimension % len(_PRIMES)])
    uniform = (total % 1).clamp(2**-24, 1 - 2**-24)
    return (torch.erfinv(2 * uniform - 1) * 2**0.5 if distribution == "normal" else uniform).float()


class FixedDraws(TorchFunctionMode):
    """Gives the results of random operators in an eager run.

    Dropout is a fixed factor in the comparison, yet reaches the dispatcher as `bernoulli_`. This
    mode sees the module's own calls, and so tells the two apart.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rows = 0
        self._function = ""

    @contextmanager
    def on_batch(self, rows: int) -> Iterator[None]:
        self._rows = rows
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_UNUSUAL_SEED)
            with self:
                yield

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        self._function = getattr(func, "__name__", "")
        return func(*args, **kwargs or {})

    def replaces(self, op: OpOverload) -> bool:
        if op is torch.ops.aten.bernoulli_.float:
            return "bernoulli" in self._function or "alpha_dropout" in self._function
        return str(op.overloadpacket) in TRANSLATIONS

    def run(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        parameters = op._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(kwargs)
        given = {each.name: given.get(each.name, each.default_value) for each in parameters}
        tensors: dict[Value, Tensor] = {}

        def as_value(tensor: Tensor) -> Value:
            value = Value(*_type_of(tensor))
            tensors[value] = tensor.clone()
            return value

        arguments = tree_map_only(Tensor, as_value, given)
        # The real operator checks its arguments, and makes the tensor for the result.
        result: Tensor = op(*args, **kwargs)
        # A module that sets the seed wants the same numbers in every step, which a Program does not
        # draw. That module keeps its real numbers, and so fails the comparison.
        if result.is_meta or torch.initial_seed() != _UNUSUAL_SEED:
            return result
        graph = Graph()
        drawn = TRANSLATIONS[str(op.overloadpacket)](
            Call(graph, str(op), arguments, [_type_of(result)])
        )
        assert isinstance(drawn, Value)
        for node in graph.needed_for([drawn]):
            if node.refusal:
                return result
            operands = tree_map_only(Value, tensors.__getitem__, node.arguments)
            operands = tree_map_only(sympy.Integer, int, operands)
            tensors.update(zip(node.results, self._compute(node.op, operands), strict=True))
        return result.copy_(tensors[drawn])

    def _compute(self, op: str, operands: Mapping[str, Any]) -> Sequence[Tensor]:
        if op == "gradmesh.random":
            distribution, size = operands["distribution"], operands["size"]
            return [fixed_numbers(distribution, size, self._rows, torch.device("cpu"))]
        _, name, overload = op.split(".")
        results = getattr(getattr(torch.ops.aten, name), overload)(**operands)
        return results if isinstance(results, tuple) else [results]


def _type_of(tensor: Tensor) -> tuple[torch.dtype, tuple[sympy.Integer, ...]]:
    return tensor.dtype, tuple(map(sympy.Integer, tensor.shape))
