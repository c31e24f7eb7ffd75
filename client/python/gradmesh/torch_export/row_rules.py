"""For each operator, where the rows of an argument go in its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradmesh.torch_export.graph import Node, Rows, Value
from gradmesh.torch_export.sizes import ONE, ROWS, per_row, product, quotient


@dataclass(frozen=True)
class Use:
    """An argument of a node that has rows."""

    node: Node
    name: str
    # Its position, if the argument is a list.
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
        """1 for the last dimension."""
        return self.value.ndim - self.dim

    @property
    def result(self) -> Value:
        return self.node.results[0]

    @property
    def is_first(self) -> bool:
        return self.name == next(iter(self.node.arguments))


# Gives the dimension that the one with the rows becomes, or the rows of a dimension that changes
# its size, or None if the operator mixes them.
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
    is_even = use["dim"] is not None and not isinstance(use["repeats"], Value)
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
    labels = _labels(inputs.split(",")[use.position], use.value.ndim)
    label, kept = labels[use.dim], _labels(output, use.result.ndim)
    return kept.index(label) if arrow and label in kept and labels.count(label) == 1 else None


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
    """Where the rows are in `self[indices]`."""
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
    return _broadcast(use) if use.from_end > 2 and (is_keyed or not use["rate"]) else None


def _batch_norm(use: Use) -> int | None:
    return use.dim if use.dim != use["axis"] and (use.rows.rounds == 1 or use["frozen"]) else None


_ELEMENTWISE = """
    __and__ __or__ __xor__ _to_copy abs acos acosh add addcdiv addcmul alias asin asinh atan atan2
    atanh binary_cross_entropy binary_cross_entropy_with_logits bitwise_and bitwise_not bitwise_or
    bitwise_xor broadcast_to by_mode ceil celu clamp clamp_max clamp_min clip clone contiguous copy
    cos cosh detach div elu eq erf erfc exp exp2 expand expand_as expm1 fill floor floor_divide fmod
    full_like ge gelu gt hardshrink hardsigmoid hardswish hardtanh huber_loss isfinite isinf isnan
    kl_div l1_loss le leaky_relu lerp lgamma log log10 log1p log2 log_sigmoid logaddexp logical_and
    logical_not logical_or logical_xor logit lt masked_fill maximum minimum mish
    mse_loss mul nan_to_num ne neg ones_like pow reciprocal relu relu6 remainder round rsqrt rsub
    selu sigmoid sign silu sin sinh smooth_l1_loss soft_margin_loss softplus softshrink sqrt square
    sub tan tanh threshold to trunc type_as where xlogy zeros_like
"""
_ALONG = """
    _log_softmax _softmax all amax amin any argmax argmin cat chunk cosine_similarity count_nonzero
    cummax cummin cumprod cumsum diff flip glu linalg_norm linalg_vecdot linalg_vector_norm
    log_softmax logcumsumexp logsumexp mean narrow prod roll select slice slice_scatter softmax
    split split_with_sizes std std_mean sum topk unbind var var_mean
"""
# These have no argument with rows, or the exporter writes them in another form.
_WITHOUT_ROWS = """
    _weight_norm arange eye full linspace new_full new_ones new_zeros ones scalar_tensor sym_numel
    sym_size tril_indices triu_indices zeros
"""

_BY_NAMES: dict[str, Rule] = {
    _ELEMENTWISE: _broadcast,
    _ALONG: _along,
    _WITHOUT_ROWS: lambda use: None,
    "max min": lambda use: _broadcast(use) if use["other"] else _along(use),
    "_unsafe_view flatten reshape squeeze unflatten view view_as": _first_only(_reshape),
    "t transpose": _transpose,
    "permute": lambda use: _dimensions(use["dims"], use.value.ndim).index(use.dim),
    "movedim": _movedim,
    "stack unsqueeze": _new_dimension,
    "select_scatter": lambda use: _along(use) if use.is_first else _new_dimension(use),
    "repeat tile": _repeat,
    "repeat_interleave": _repeat_interleave,
    "diagonal": _diagonal,
    "unfold": lambda use: None if use.dim == use["dimension"] % use.value.ndim else use.dim,
    "constant_pad_nd pad": _pad,
    "one_hot": lambda use: use.dim if use["num_classes"] != -1 else None,
    "prelu": _first_only(lambda use: use.dim),
    "layer_norm rms_norm": _along_last(lambda use: len(use["normalized_shape"])),
    "adaptive_avg_pool1d adaptive_max_pool1d avg_pool1d linear max_pool1d upsample_linear1d "
    "upsample_nearest1d": _along_last(lambda use: 1),
    "adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d max_pool2d tril triu upsample_bicubic2d "
    "upsample_bilinear2d upsample_nearest2d": _along_last(lambda use: 2),
    "adaptive_avg_pool3d avg_pool3d max_pool3d pixel_shuffle pixel_unshuffle": _along_last(
        lambda use: 3
    ),
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution": (
        _first_only(_convolution)
    ),
    "group_norm": _first_only(_leading),
    "addmm baddbmm bmm dot matmul mm mv": _matmul,
    "outer": lambda use: 0 if use.is_first else 1,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "gather scatter scatter_add": _gather,
    "index_select": _index_select,
    "index": _index,
    "index_put": _index_put,
    "cross_entropy_loss nll_loss nll_loss_nd sparse_categorical_crossentropy": (
        lambda use: use.dim if use.name == "label" else _class_loss(use)
    ),
    "lookup": lambda use: None if use.is_first else use.dim,
    "dropout": lambda use: use.dim if use.rows.rounds == 1 else None,
    "attention": _attention,
    "batch_norm": _first_only(_batch_norm),
    "recurrent": lambda use: _leading(use) if use.name in ("x", "states") else None,
}
RULES = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
