"""Rewrites traced ATen calls whose traced form would not work on a rank.

A rank has other batch sizes, strides and devices than the trace had. A call that has no translation
here or in layers.py goes into the Program as it is, if the operator registry allows it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradmesh.torch_export.conversion import ctc, progressions
from gradmesh.torch_export.conversion.graph import Arguments, Graph, TensorType, Value
from gradmesh.torch_export.registry import DEFINITIONS
from gradmesh.torch_export.sizes import ONE, ROWS

ALLOWED = frozenset(name for name in DEFINITIONS if name.startswith("aten."))

_END = 2**63 - 1


@dataclass(frozen=True)
class Call:
    """Holds one traced call of a functional operator, with all the arguments of its schema."""

    graph: Graph
    op: str
    arguments: Arguments
    types: list[TensorType]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def x(self) -> Value:
        first: Value = next(iter(self.arguments.values()))
        return first

    @property
    def type(self) -> TensorType:
        return self.types[0]

    def refuse(self, detail: str) -> Value:
        inputs = [item for item in self.arguments.values() if isinstance(item, Value)]
        return self.graph.refuse(f"{self.op} {detail}", self.type, *inputs)


# A translation that returns None leaves the call as it is.
type Translation = Callable[[Call], Value | list[Value] | None]


def _same(call: Call) -> Value:
    return call.x


def _cast(call: Call) -> Value:
    return call.graph.cast(call.x, call.type[0])


def _reshape(call: Call) -> Value:
    """Uses reshape, since a view fails if a rank's tensor has other strides than the traced one."""
    if call.type[0] != call.x.dtype:
        return call.refuse("to another type")
    return call.graph.reshape(call.x, call.type[1])


def _expand(call: Call) -> Value:
    return call.graph.expand(call.x, call.type[1])


def _broadcast(call: Call) -> list[Value]:
    return [call.graph.expand(x, call.type[1]) for x in call["tensors"]]


def _copy(call: Call) -> Value | None:
    source = call.arguments.get("src", call.arguments.get("value"))
    if not isinstance(source, Value):
        return call.graph.full(call.type, source)
    return call.graph.expand(call.graph.cast(source, call.type[0]), call.type[1])


def _filled(number: int | None) -> Translation:
    """Uses `full`, which needs only sizes and so keeps no other tensor alive."""
    return lambda call: call.graph.full(call.type, call["fill_value"] if number is None else number)


def _slice(call: Call) -> Value | None:
    is_whole = call["end"] in (None, _END, call.x.shape[call["dim"]])
    return call.x if is_whole and call["start"] in (None, 0) and call["step"] == 1 else None


def _squeeze(call: Call) -> Value:
    """Names the dimensions to drop, so that a batch of one row or one step keeps its own."""
    x = call.x
    chosen = call.arguments.get("dim", range(x.ndim))
    chosen = [chosen] if isinstance(chosen, int) else chosen
    ones = sorted(d % x.ndim for d in chosen if x.ndim and x.shape[d] == 1)
    return call.graph.add("aten.squeeze.dims", call.type, self=x, dim=ones) if ones else x


def _reversed(call: Call) -> Value:
    order = list(reversed(range(call.x.ndim)))
    return call.graph.add("aten.permute.default", call.type, self=call.x, dims=order)


def _transposed(call: Call) -> Value:
    first, second = list(call.arguments.values())[1:] or (-2, -1)
    return call.graph.add("aten.transpose.int", call.type, self=call.x, dim0=first, dim1=second)


def _cat(call: Call) -> Value | None:
    # PyTorch skips tensors of the shape [0], with which caches start.
    parts = [part for part in call["tensors"] if part.shape != (0,)] or call["tensors"]
    if len(parts) == 1:
        return call.graph.cast(parts[0], call.type[0])
    return call.graph.add("aten.cat.default", call.type, tensors=parts, dim=call["dim"])


def _index_put(call: Call) -> Value | None:
    """Writes `x[mask] = number` without a size that depends on the data."""
    x, (mask, *others), number = call.x, call["indices"], call["values"]
    if others or mask is None or mask.dtype != torch.bool or number.ndim or call["accumulate"]:
        return None
    mask = call.graph.reshape(mask, mask.shape + (ONE,) * (x.ndim - mask.ndim))
    number = call.graph.cast(number, x.dtype)
    return call.graph.add("aten.where.self", x.type, condition=mask, self=number, other=x)


def _index(call: Call) -> Value | None:
    index, *others = call["indices"]
    if others or index is None:
        return None
    return progressions.within_rows(call.graph, call.x, index, call.type)


def _index_select(call: Call) -> Value | None:
    x, dim, index = call.x, call["dim"], call["index"]
    if x.ndim == 0 or progressions.is_identity(index, x.shape[dim]):
        return x if x.ndim else None
    return None if dim % x.ndim else progressions.within_rows(call.graph, x, index, call.type)


def _scatter(call: Call) -> Value | None:
    source = call.arguments.get("src")
    fills_all = source and source.type == call.type and call.x.ndim == 1
    is_copy = fills_all and "reduce" not in call.arguments
    return source if is_copy and progressions.is_identity(call["index"], call.x.shape[0]) else None


def _where(call: Call) -> Value | None:
    x = call.arguments.get("self")
    fits = isinstance(x, Value) and x.type == call.type
    return x if fits and progressions.is_always_true(call["condition"]) else None


def _split(call: Call) -> list[Value] | None:
    """Turns a split into equal parts of B rows into a chunk, which need not know B."""
    dim, size = call["dim"], call["split_size"]
    if call.op != "aten.split.Tensor" or not call.x.shape[dim].has(ROWS):
        return None
    if call.x.shape[dim] != size * len(call.types):
        return None
    arguments = {"self": call.x, "chunks": len(call.types), "dim": dim}
    return call.graph.add_node("aten.chunk.default", arguments, call.types)


def _ctc_loss(call: Call) -> Value:
    targets = ctc.checked_targets(call.graph, call.x, call["targets"], call["target_lengths"])
    return call.graph.add(call.op, call.type, **call.arguments | {"targets": targets})


_BY_NAMES: dict[str, Translation] = {
    "alias clone contiguous lift_fresh_copy positive resolve_conj resolve_neg": _same,
    "_to_copy to type_as": _cast,
    "_unsafe_view flatten ravel reshape reshape_as unflatten view view_as": _reshape,
    "broadcast_to expand expand_as": _expand,
    "broadcast_tensors": _broadcast,
    "copy fill": _copy,
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided": _filled(0),
    "new_zeros zero zeros zeros_like": _filled(0),
    "new_ones ones ones_like": _filled(1),
    "full full_like new_full": _filled(None),
    "detach": lambda call: call.graph.detach(call.x),
    "slice": _slice,
    "squeeze": _squeeze,
    "numpy_T": _reversed,
    "mT swapaxes swapdims": _transposed,
    "cat concat concatenate": _cat,
    "index_put": _index_put,
    "index": _index,
    "index_select": _index_select,
    "scatter": _scatter,
    "where": _where,
    "ctc_loss": _ctc_loss,
    "split": _split,
    # PyTorch only flags these views as conjugated or negated, which few of a rank's kernels heed.
    "_conj": lambda call: call.graph.add("aten._conj_physical.default", call.type, self=call.x),
    "_neg_view": lambda call: call.graph.add("aten.neg.default", call.type, self=call.x),
}
TRANSLATIONS = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
