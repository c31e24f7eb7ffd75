"""Describes PyTorch's tensors and arguments in the messages of a Program."""

from collections.abc import Iterable
from dataclasses import dataclass

import sympy
import torch

from gradmesh.errors import ExportError
from gradmesh.v1 import program_pb2 as pb
from gradmesh.v1.rules_pb2 import NoOptions

_TYPES = {
    torch.float32: pb.FLOAT32,
    torch.float64: pb.FLOAT64,
    torch.float16: pb.FLOAT16,
    torch.bfloat16: pb.BFLOAT16,
    torch.int64: pb.INT64,
    torch.int32: pb.INT32,
    torch.bool: pb.BOOL,
}
_ROWS = sympy.Symbol("B")


@dataclass(frozen=True)
class Ref:
    """A position in Graph.values, as distinct from an integer argument."""

    id: int


def data_type(dtype: torch.dtype) -> pb.DataType:
    if dtype not in _TYPES:
        raise ExportError(f"a Program cannot hold {dtype}, only {', '.join(map(str, _TYPES))}")
    return _TYPES[dtype]


def argument(value: object) -> pb.Argument:
    match value:
        case None:
            return pb.Argument()
        case Ref():
            return pb.Argument(value=value.id)
        case bool():
            return pb.Argument(flag=value)
        case int():
            return pb.Argument(integer=value)
        case float():
            return pb.Argument(real=value)
        case str():
            return pb.Argument(text=value)
        case torch.dtype():
            return pb.Argument(type=data_type(value))
        case torch.device():
            return pb.Argument(device=NoOptions())
        case list() | tuple():
            return pb.Argument(list=pb.Argument.List(items=map(argument, value)))
    raise ExportError(f"a Program cannot hold the argument {value!r}")


class ValueDescriber:
    """Names the open sizes of the inputs: B for the rows, then T, T2, T3 and so on."""

    def __init__(self, inputs: Iterable[torch.Tensor]) -> None:
        self._names: dict[sympy.Expr, sympy.Symbol] = {}
        lengths = 0
        for tensor in inputs:
            rows, *others = map(_expression, tensor.shape)
            self._names[rows] = _ROWS
            for size in others:
                if size.is_Symbol and size not in self._names:
                    lengths += 1
                    self._names[size] = sympy.Symbol("T" if lengths == 1 else f"T{lengths}")

    def describe(self, traced: object) -> pb.Value:
        if isinstance(traced, int | torch.SymInt):
            return pb.Value(form=pb.Value.SCALAR, type=pb.INT64)
        if not isinstance(traced, torch.Tensor):
            raise ExportError(f"a Program cannot hold a value of type {type(traced).__name__}")
        sizes = [_expression(size).xreplace(self._names) for size in traced.shape]
        return pb.Value(
            form=pb.Value.TENSOR,
            type=data_type(traced.dtype),
            shape=map(_dimension, sizes),
            row_dimension=next((d for d, size in enumerate(sizes) if size.has(_ROWS)), None),
        )


def _expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _dimension(size: sympy.Expr) -> pb.Dimension:
    for_one_row = size.subs(_ROWS, 1)
    return pb.Dimension(
        size=int(for_one_row) if for_one_row.is_number else 0,
        symbol="" if size.is_number else str(size),
    )
