"""Separates a module's losses from their means, so that the engine can take those globally.

A mean of each rank's mean would be wrong whenever ranks have different numbers of rows or tokens.
The Program therefore returns the unreduced losses where it can, as with reduction="none". Any other
loss function is followed by sums, for which the engine need not gather the function's inputs.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from gradmesh.torch_export.conversion.graph import Graph, Node, Value
from gradmesh.torch_export.sizes import ONE, ROWS, per_row, product

_NONE, _MEAN, _SUM = 0, 1, 2
_ELEMENTWISE = {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
}
_OF_CLASSES = {"cross_entropy_loss", "nll_loss", "nll_loss_nd"}


@dataclass(frozen=True)
class _Losses:
    """Unreduced losses, with a mask of those that count in their mean."""

    values: Value
    mask: Value | None = None


def without_final_means(graph: Graph, outputs: dict[str, Value]) -> dict[str, Value]:
    """Replaces each output that is a mean by its terms, and adds "NAME_mask" if it has a mask."""
    result = dict(outputs)
    for name, value in outputs.items():
        losses = None if f"{name}_mask" in outputs else _unreduced(graph, value)
        if losses:
            result[name] = losses.values
            if losses.mask:
                result[f"{name}_mask"] = losses.mask
    graph.keeps_precision = False
    return result


def with_explicit_reductions(nodes: Iterable[Node]) -> list[Node]:
    """Replaces each loss function that reduces over the rows by its terms and their sum or mean.

    The new nodes take over the results of the old ones, and belong to no `Graph`.
    """
    replaced: list[Node] = []
    for node in nodes:
        is_loss = node.name in _ELEMENTWISE | _OF_CLASSES and not node.refusal
        if is_loss and any(size.has(ROWS) for size in node.arguments["self"].shape):
            graph = Graph()
            graph.scope, graph.keeps_precision = node.scope, node.keeps_precision
            if (total := _reduced(graph, node)) is not None:
                steps = graph.needed_for([total])
                steps[-1].results, node.results[0].node = node.results, steps[-1]
                replaced += steps
                continue
        replaced.append(node)
    return replaced


def _reduced(graph: Graph, node: Node) -> Value | None:
    """Returns the result of a loss function from its terms, or None if it has no reduction."""
    reduction, result = node.arguments["reduction"], node.results[0].type
    if reduction == _NONE:
        return None
    losses = _of_elements(graph, node) if node.name in _ELEMENTWISE else _of_classes(graph, node)
    if losses is None:
        return None
    terms, mask = losses.values, losses.mask
    if mask is None:
        op = "aten.mean.default" if reduction == _MEAN else "aten.sum.default"
        return graph.add(op, result, self=terms, dtype=None)
    terms = graph.add("aten.where.ScalarOther", terms.type, condition=mask, self=terms, other=0)
    total = graph.add("aten.sum.default", result, self=terms, dtype=None)
    if reduction == _SUM:
        return total
    shares = mask
    if (weight := node.arguments["weight"]) is not None:
        ids = _valid_labels(graph, node.arguments["target"], mask)
        shares = graph.add("aten.index.Tensor", terms.type, self=weight, indices=[ids])
        shares = graph.add("aten.mul.Tensor", terms.type, self=shares, other=mask)
    divisor = graph.add("aten.sum.default", result, self=shares, dtype=total.dtype)
    return graph.add("aten.div.Tensor", result, self=total, other=divisor)


def _unreduced(graph: Graph, scalar: Value) -> _Losses | None:
    """Returns losses whose mean is `scalar`, equally many for each row, or None."""
    node = scalar.node
    if node is None or node.refusal or scalar.shape:
        return None
    graph.scope, graph.keeps_precision = node.scope, node.keeps_precision
    losses = None
    if node.name == "mean":
        x = node.arguments["self"]
        losses = _Losses(graph.cast(x, scalar.dtype)) if x.ndim else _unreduced(graph, x)
    elif node.name in _ELEMENTWISE and node.arguments["reduction"] == _MEAN:
        losses = _of_elements(graph, node)
    elif node.name in _OF_CLASSES and node.arguments["reduction"] == _MEAN:
        # With weights of classes, the divisor is a sum of weights, which a mask cannot express.
        if node.arguments["weight"] is None or node.arguments["target"].dtype.is_floating_point:
            losses = _of_classes(graph, node)
    elif node.name in ("neg", "mul", "div", "add", "sub"):
        losses = _combined(graph, node)
    return losses if losses and per_row(product(losses.values.shape)) is not None else None


def _of_elements(graph: Graph, node: Node) -> _Losses:
    pair = [node.arguments["self"].shape, node.arguments["target"].shape]
    ndim = max(map(len, pair))
    first, second = ((ONE,) * (ndim - len(shape)) + shape for shape in pair)
    shape = tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))
    arguments = node.arguments | {"reduction": _NONE}
    return _Losses(graph.add(node.op, (node.results[0].dtype, shape), **arguments))


def _of_classes(graph: Graph, node: Node) -> _Losses | None:
    x, target = node.arguments["self"], node.arguments["target"]
    result = x.dtype, x.shape[:1] + x.shape[2:]
    arguments = node.arguments | {"reduction": _NONE}
    if x.ndim < 2:
        return None
    if target.dtype.is_floating_point:
        return _Losses(graph.add(node.op, result, **arguments))
    ignored = arguments["ignore_index"]
    mask = graph.add("aten.ne.Scalar", (torch.bool, target.shape), self=target, other=ignored)
    is_plain = arguments["weight"] is None and not arguments.get("label_smoothing")
    if node.name != "cross_entropy_loss" or x.ndim > 2 or not is_plain:
        return _Losses(graph.add(node.op, result, **arguments), mask)
    # gradmesh's own cross-entropy is used because it supports tensor-parallel logits.
    label = _valid_labels(graph, target, mask)
    op = "gradmesh.sparse_categorical_crossentropy"
    return _Losses(graph.add(op, result, x=x, label=label, from_logits=True), mask)


def _valid_labels(graph: Graph, target: Value, mask: Value) -> Value:
    """Returns the labels with the class 0 in place of those that are ignored."""
    return graph.add("aten.mul.Tensor", target.type, self=target, other=mask)


def _combined(graph: Graph, node: Node) -> _Losses | None:
    """Unreduces arithmetic on means: a mean that is scaled, shifted, or added to another."""
    left, right = node.arguments["self"], node.arguments.get("other")
    if not isinstance(left, Value) or node.arguments.get("rounding_mode"):
        return None
    if node.name == "div" and right == ROWS and (summed := _terms_of_sum(graph, left)):
        return _of_each_row(graph, "aten.sum.dim_IntList", summed)
    first = _unreduced(graph, left)
    second = _unreduced(graph, right) if isinstance(right, Value) and node.name != "div" else None
    if first and second and node.name != "mul" and first.mask is second.mask:
        if first.mask is None and first.values.shape != second.values.shape:
            first, second = (
                _of_each_row(graph, "aten.mean.dim", x.values) for x in (first, second)
            )
    elif first:
        second = None
    terms = {name: each for name, each in (("self", first), ("other", second)) if each}
    dtype = node.results[0].dtype
    if not terms or len({each.values.shape for each in terms.values()}) > 1:
        return None
    arguments = {name: graph.cast(each.values, dtype) for name, each in terms.items()}
    like = next(iter(terms.values()))
    values = graph.add(node.op, (dtype, like.values.shape), **node.arguments | arguments)
    return _Losses(values, like.mask)


def _terms_of_sum(graph: Graph, total: Value) -> Value | None:
    node = total.node
    if node and node.name in _ELEMENTWISE and node.arguments["reduction"] == _SUM:
        return _of_elements(graph, node).values
    return node.arguments["self"] if node and node.name == "sum" else None


def _of_each_row(graph: Graph, reduction: str, x: Value) -> _Losses | None:
    entries = per_row(product(x.shape))
    if entries is None or not x.dtype.is_floating_point:
        return None
    x = graph.reshape(x, (ROWS, entries))
    return _Losses(graph.add(reduction, (x.dtype, (ROWS,)), self=x, dim=[1], keepdim=False))
