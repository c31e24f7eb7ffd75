"""Chooses the operator of a Program that stands for a traced call."""

import operator
from collections.abc import Callable
from importlib import resources
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from gradmesh.errors import ExportError

# An operator with its arguments, or the earlier node that a call with no effect equals.
type Translation = tuple[str, list[Any]] | Node

aten = torch.ops.aten

_ALLOWED = frozenset((resources.files("gradmesh") / "v1/aten_operators.txt").read_text().split())

# Where and how a tensor is stored is the rank's decision.
_STORAGE_OPTIONS = {"layout", "memory_format", "pin_memory"}

_ARITHMETIC: dict[object, str] = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.floordiv: "floordiv",
    operator.mod: "mod",
    torch.sym_min: "min",
    torch.sym_max: "max",
}


def translate(node: Node) -> Translation:
    """Raises ExportError, with the operator's name, if no allowed operator stands for the call."""
    op = node.target
    if isinstance(op, OpOverload):
        names = [parameter.name for parameter in op._schema.arguments]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if op in _RULES and (translation := _RULES[op](*_positional(op, given, len(names)))):
            return translation
        if op.namespace != "aten" or op.overloadpacket.__name__ not in _ALLOWED:
            raise ExportError(str(op))
        given = {name: value for name, value in given.items() if name not in _STORAGE_OPTIONS}
        return str(op), _positional(op, given, max(map(names.index, given)) + 1)
    if isinstance(node.meta.get("val"), int | torch.SymInt):
        if op in _ARITHMETIC:
            return "gradmesh.arithmetic", [_ARITHMETIC[op], *node.args]
        if op is operator.neg:
            return "gradmesh.arithmetic", ["sub", 0, *node.args]
    raise ExportError(getattr(op, "__name__", str(op)))


def _positional(op: OpOverload, given: dict[str, Any], count: int) -> list[Any]:
    return [given.get(each.name, each.default_value) for each in op._schema.arguments[:count]]


def _linear(x: Node, weight: Node, bias: Node | None) -> Translation:
    return "gradmesh.linear", [x, weight, bias, True]


def _addmm(bias: Node, x: Node, weight: Node, beta: float, alpha: float) -> Translation | None:
    is_layer = (
        weight.op == "placeholder"
        and all(isinstance(size, int) for size in weight.meta["val"].shape)
        and bias.meta["val"].shape == weight.meta["val"].shape[1:]
        and beta == alpha == 1
    )
    return ("gradmesh.linear", [x, weight, bias, False]) if is_layer else None


def _embedding(
    table: Node, ids: Node, padding_idx: int, scale_grad_by_freq: bool, _sparse: bool
) -> Translation:
    if scale_grad_by_freq:
        raise ExportError("aten.embedding.default with scale_grad_by_freq")
    return "gradmesh.lookup", [table, ids, padding_idx]


def _dropout(x: Node, rate: float, train: bool) -> Translation:
    return ("gradmesh.dropout", [x, float(rate)]) if train and rate > 0 else x


def _attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout_rate: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Translation:
    if enable_gqa:
        raise ExportError("aten.scaled_dot_product_attention.default with enable_gqa")
    return "gradmesh.attention", [query, key, value, mask, float(dropout_rate), is_causal, scale]


# Each rule takes all the arguments of its operator's schema. With None, the call stays as it is.
_RULES: dict[OpOverload, Callable[..., Translation | None]] = {
    aten.linear.default: _linear,
    aten.addmm.default: _addmm,
    aten.embedding.default: _embedding,
    aten.dropout.default: _dropout,
    aten.scaled_dot_product_attention.default: _attention,
    # torch.tensor(...) inside a forward method is traced as these two.
    aten.lift_fresh_copy.default: lambda constant: constant,
    aten.detach_.default: lambda x: ("aten.detach.default", [x]),
}
