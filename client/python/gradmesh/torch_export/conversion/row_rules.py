"""Implements the row rules that the operator registry names.

A rule says where the rows of the batch are in an operator's results, given where they are in one of
its arguments. rows.py applies the rules to a whole graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradmesh.torch_export.conversion.graph import Node, Rows, Value
from gradmesh.torch_export.registry import DEFINITIONS
from gradmesh.torch_export.sizes import ONE, ROWS, per_row, product, quotient
from gradmesh.v1.operators_pb2 import RowRule


@dataclass(frozen=True)
class Use:
    """Describes one argument of a node, if that argument has the rows of the batch."""

    node: Node
    name: str
    # If the argument is a list, the value has this position in it.
    position: int
    value: Value
    rows: Rows

    def __getitem__(self, name: str) -> Any:
        return self.node.arguments.get(name)

    @property
    def dim(self) -> int:
        return self.rows.dimension

    @property
    def from_end(self) -> int:
        """Counts the dimension of the rows from the end, with 1 for the last."""
        return self.value.ndim - self.dim

    @property
    def result(self) -> Value:
        return self.node.results[0]

    @property
    def is_first(self) -> bool:
        return self.name == next(iter(self.node.arguments))


# A rule returns the dimension of the result that has the rows, or Rows if that dimension changes
# its size. It returns None if the operator mixes rows.
type Rule = Callable[[Use], int | Rows | None]


def _dimensions(chosen: int | Sequence[int] | None, ndim: int) -> list[int]:
    """None and an empty list stand for all."""
    chosen = [chosen] if isinstance(chosen, int) else chosen
    return [d % ndim for d in chosen or range(ndim)]


def _broadcast(use: Use) -> int:
    return use.result.ndim - use.from_end


def _first_only(rule: Rule) -> Rule:
    return lambda use: rule(use) if use.is_first else None


def _avoiding(use: Use, chosen: int | Sequence[int] | None) -> int | None:
    """The operator works along the dimensions `chosen`, and may remove them."""
    ndim = max(value.ndim for value in use.node.inputs)
    dim, worked = ndim - use.from_end, _dimensions(chosen, ndim)
    if dim in worked:
        return None
    return dim if use.result.ndim == ndim else dim - sum(d < dim for d in worked)


def _along(use: Use) -> int | None:
    return _avoiding(use, use["dims"] if "dims" in use.node.arguments else use["dim"])


def _along_last(count: Callable[[Use], int]) -> Rule:
    return _first_only(lambda use: use.dim if use.from_end > count(use) else None)


def _leading(use: Use) -> int | None:
    return 0 if use.dim == 0 else None


def _convolution(use: Use) -> int | None:
    return _leading(use) if use.value.ndim == use["weight"].ndim else None


def _reshape(use: Use) -> Rows | None:
    """The rows survive if the same number of elements comes before each, and after it."""
    shape = use.result.shape
    dim = next((d for d, size in enumerate(shape) if size.has(ROWS)), None)
    if dim is None or (entries := per_row(shape[dim])) is None:
        return None
    rounds = quotient(product(use.value.shape[: use.dim]) * use.rows.rounds, product(shape[:dim]))
    return None if rounds is None or quotient(entries, rounds) is None else Rows(dim, rounds)


def _transpose(use: Use) -> int:
    first, second = _dimensions(
        [use["dim0"] or 0, -1 if use["dim1"] is None else use["dim1"]], use.value.ndim
    )
    return {first: second, second: first}.get(use.dim, use.dim)


def _movedim(use: Use) -> int:
    ndim = use.value.ndim
    sources, targets = _dimensions(use["source"], ndim), _dimensions(use["destination"], ndim)
    sources += [d for d in range(ndim) if d not in sources]
    targets += [d for d in range(ndim) if d not in targets]
    return targets[sources.index(use.dim)]


def _new_dimension(use: Use) -> int:
    return int(use.dim + (use["dim"] % use.result.ndim <= use.dim))


def _repeat(use: Use) -> Rows:
    dim = _broadcast(use)
    times = quotient(use.result.shape[dim], use.value.shape[use.dim]) or ONE
    return Rows(dim, use.rows.rounds * times)


def _repeat_interleave(use: Use) -> Rows | None:
    keeps_shape = use["dim"] is not None or use.value.ndim == 1
    is_even = keeps_shape and not isinstance(use["repeats"], Value)
    return use.rows if is_even else None


def _diagonal(use: Use) -> int | None:
    worked = _dimensions([use["dim1"], use["dim2"]], use.value.ndim)
    return None if use.dim in worked else use.dim - sum(d < use.dim for d in worked)


def _pad(use: Use) -> int | None:
    pair = use["pad"][2 * use.from_end - 2 : 2 * use.from_end]
    return use.dim if all(amount == 0 for amount in pair) else None


def _matmul(use: Use) -> int | None:
    names = [name for name, item in use.node.arguments.items() if isinstance(item, Value)]
    *added, left, right = names
    if use.name in added:
        return _broadcast(use)
    if use.value.ndim == 1 or use.from_end == (1 if use.name == left else 2):
        return None
    # A vector leaves no dimension of its own in the result.
    other = use[right if use.name == left else left]
    return _broadcast(use) + (other.ndim == 1 and use.from_end > 1)


def _einsum(use: Use) -> int | None:
    inputs, arrow, output = use["equation"].replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    labels = _labels(inputs.split(",")[use.position], use.value.ndim)
    label, kept = labels[use.dim], _labels(output, use.result.ndim)
    return kept.index(label) if label in kept and labels.count(label) == 1 else None


def _labels(term: str, ndim: int) -> list[str | int]:
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - ndim, 0), *after]


def _tensordot(use: Use) -> int | None:
    summed = [d % use.value.ndim for d in use[f"dims_{use.name}"]]
    start = 0 if use.is_first else use["self"].ndim - len(summed)
    return None if use.dim in summed else start + use.dim - sum(d < use.dim for d in summed)


def _gather(use: Use) -> int | None:
    """Gathering and scattering pair positions off in all dimensions but one."""
    if use.dim == use["dim"] % use.value.ndim:
        return use.dim if use.node.name == "gather" and use.name == "index" else None
    return use.dim if use["self"].rows == use["index"].rows == use.rows else None


def _index_select(use: Use) -> int | None:
    dim = int(use["dim"] % use.result.ndim)
    return dim if not use.is_first else None if use.dim == dim else use.dim


def _index(use: Use) -> int | None:
    """Finds the rows in `self[indices]`."""
    x, indices = use["self"], use["indices"]
    places = [d for d, index in enumerate(indices) if index is not None]
    if any(indices[d].dtype == torch.bool for d in places):
        return None
    ndim = max(indices[d].ndim for d in places)
    start = places[0] if places[-1] - places[0] < len(places) else 0
    if use.name == "values":
        return int(x.ndim - len(places) + ndim - use.from_end)
    if use.name == "indices":
        return int(start + ndim - use.from_end)
    if use.dim not in places:
        dim = use.dim - sum(d < use.dim for d in places)
        return dim if dim < start else int(dim + ndim)
    index = indices[use.dim]
    if not index.holds_row_numbers or x.shape[use.dim] != ROWS:
        return None
    return int(start + ndim - index.ndim + index.rows.dimension)


def _index_put(use: Use) -> int | None:
    x = use["self"]
    own = x.rows and _index(Use(use.node, "self", 0, x, x.rows))
    return x.rows.dimension if own is not None and own == _index(use) else None


def _class_loss(use: Use) -> int | None:
    if use.name == "target" and not use.value.dtype.is_floating_point:
        return use.dim
    return _avoiding(use, 1) if use.name != "weight" and use.value.ndim > 1 else None


def _attention(use: Use) -> int | None:
    # Dropout finds the rows of the weights where the queries have theirs.
    rows = use["query"].rows
    is_keyed = rows is not None and rows.rounds == 1 and use["query"].ndim == use.result.ndim
    return _broadcast(use) if use.from_end > 2 and (is_keyed or not use["dropout_rate"]) else None


def _stacked(use: Use) -> int | None:
    tensors = {name: item for name, item in use.node.arguments.items() if isinstance(item, Value)}
    item_dims = use.node.definition.item_dims
    if len(tensors) != len(item_dims):
        return None
    stacks = {name: x.ndim - n for (name, x), n in zip(tensors.items(), item_dims, strict=True)}
    own = stacks[use.name]
    return max(stacks.values()) - own + use.dim if use.dim < own else None


def _outer(use: Use) -> int | None:
    """`outer` pairs the elements of two vectors, and `cdist` the vectors of two matrices."""
    if use.value.ndim == 1 or use.from_end == 2:
        return use.result.ndim - (2 if use.is_first else 1)
    return _broadcast(use) if use.from_end > 2 else None


def _cat(use: Use) -> int | Rows | None:
    """Tensors that are joined along their rows run through all the rows once for each of them."""
    if use.dim != use["dim"] % use.value.ndim:
        return use.dim
    parts = use["tensors"]
    if not all(part.rows and part.rows.dimension == use.dim for part in parts):
        return None
    entries = {quotient(part.shape[use.dim], part.rows.rounds) for part in parts}
    return Rows(use.dim, sum(part.rows.rounds for part in parts)) if len(entries) == 1 else None


def _segments(use: Use) -> int | Rows | None:
    """A cut along the rows keeps them apart if each part gets whole rounds."""
    if use.dim != use["dim"] % use.value.ndim:
        return use.dim
    rounds = quotient(use.rows.rounds, ONE * use["chunks"])
    return None if rounds is None else Rows(use.dim, rounds)


def _search(use: Use) -> int | None:
    return use.dim if use.name == "self" or use.from_end > 1 else None


def _index_add(use: Use) -> int | None:
    return None if use.name == "index" or use.dim == use["dim"] % use.value.ndim else use.dim


def _quantile(use: Use) -> int | None:
    """A vector of levels adds a dimension at the front."""
    if use.name == "q" or use["dim"] is None or use.dim == use["dim"] % use.value.ndim:
        return None
    levels = use["q"].ndim if isinstance(use["q"], Value) else 0
    return levels + use.dim - int(not use["keepdim"] and use["dim"] % use.value.ndim < use.dim)


def _diag_embed(use: Use) -> int | None:
    """The last dimension of the diagonals spreads over `dim1` and `dim2` of the result."""
    worked = _dimensions([use["dim1"], use["dim2"]], use.result.ndim)
    if use.value.ndim == use.result.ndim:
        return None if use.dim in worked else use.dim
    others = [d for d in range(use.result.ndim) if d not in worked]
    return others[use.dim] if use.from_end > 1 else None


def _ctc(use: Use) -> int | None:
    """Targets that are concatenated in one vector have no fixed part for each row."""
    is_padded = use["log_probs"].ndim == 3 and use["targets"].ndim == 2
    return 0 if is_padded and use.dim == (1 if use.is_first else 0) else None


def _batch_norm(use: Use) -> int | None:
    return use.dim if use.dim != use["axis"] and (use.rows.rounds == 1 or use["frozen"]) else None


def _custom_gradient(use: Use) -> Rows | None:
    """backward_checks.py follows the rows through the backward pass."""
    found = {result.rows for result in use["results"]}
    return found.pop() if len(found) == 1 else None


def _grouped_linear(use: Use) -> int | None:
    return use.dim if use.name == "expert" or (use.is_first and use.from_end > 1) else None


_IMPLEMENTATIONS: dict[int, Rule] = {
    RowRule.NONE: lambda use: None,
    RowRule.BROADCAST: _broadcast,
    RowRule.ALONG_DIM: _along,
    RowRule.BROADCAST_OR_ALONG_DIM: lambda use: _broadcast(use) if use["other"] else _along(use),
    RowRule.TRAILING_DIMS: _along_last(lambda use: use.node.definition.trailing_dims),
    RowRule.NORMALIZED_SHAPE: _along_last(lambda use: len(use["normalized_shape"])),
    RowRule.LEADING_DIM: _first_only(_leading),
    RowRule.NEW_DIM: _new_dimension,
    RowRule.RESHAPE: _first_only(_reshape),
    RowRule.MATMUL: _matmul,
    RowRule.CONVOLUTION: _first_only(_convolution),
    RowRule.CLASS_LOSS: lambda use: use.dim if use.name == "label" else _class_loss(use),
    RowRule.STACKED: _stacked,
    RowRule.PAIRED: _leading,
    RowRule.ATTENTION: _attention,
    RowRule.BATCH_NORM: lambda use: _batch_norm(use) if use.name in ("x", "mask") else None,
    RowRule.CAT: _cat,
    RowRule.CTC: _ctc,
    RowRule.DIAG_EMBED: _diag_embed,
    RowRule.CUSTOM_GRADIENT: _custom_gradient,
    RowRule.DIAGONAL: _diagonal,
    RowRule.DROPOUT: lambda use: use.dim if use.rows.rounds == 1 else None,
    RowRule.EINSUM: _einsum,
    RowRule.GATHER: _gather,
    RowRule.GROUPED_LINEAR: _grouped_linear,
    RowRule.INDEX: _index,
    RowRule.INDEX_ADD: _index_add,
    RowRule.INDEX_PUT: _index_put,
    RowRule.INDEX_SELECT: _index_select,
    RowRule.LOOKUP: lambda use: None if use.is_first else use.dim,
    RowRule.MOVEDIM: _movedim,
    RowRule.ONE_HOT: lambda use: use.dim if use["num_classes"] != -1 else None,
    RowRule.OUTER: _outer,
    RowRule.PAD: _pad,
    RowRule.PERMUTE: lambda use: _dimensions(use["dims"], use.value.ndim).index(use.dim),
    RowRule.QUANTILE: _quantile,
    RowRule.RECURRENT: lambda use: None if use.name.endswith(("kernel", "bias")) else _leading(use),
    RowRule.REPEAT: _repeat,
    RowRule.REPEAT_INTERLEAVE: _repeat_interleave,
    RowRule.SEARCH: _search,
    RowRule.SEGMENTS: _segments,
    RowRule.SELECT_SCATTER: lambda use: _along(use) if use.is_first else _new_dimension(use),
    RowRule.TENSORDOT: _tensordot,
    RowRule.TRANSPOSE: _transpose,
    RowRule.UNFOLD: lambda use: None if use.dim == use["dimension"] % use.value.ndim else use.dim,
}
RULES = {name: _IMPLEMENTATIONS[definition.rows] for name, definition in DEFINITIONS.items()}
