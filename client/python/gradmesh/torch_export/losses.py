"""Takes the final mean off a loss, so that the engine can take it over the global batch."""

from dataclasses import dataclass

import torch

from gradmesh.torch_export.graph import Graph, Node, Value
from gradmesh.torch_export.sizes import ONE, ROWS, per_row, product

_NONE, _MEAN = 0, 1
_ELEMENTWISE = {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "smooth_l1_loss",
}
_OF_CLASSES = {"cross_entropy_loss", "nll_loss", "nll_loss_nd"}


@dataclass(frozen=True)
class _Losses:
    values: Value
    mask: Value | None = None


def without_final_means(graph: Graph, outputs: dict[str, Value]) -> dict[str, Value]:
    result = dict(outputs)
    for name, value in outputs.items():
        losses = None if f"{name}_mask" in outputs else _unreduced(graph, value)
        if losses:
            result[name] = losses.values
            if losses.mask:
                result[f"{name}_mask"] = losses.mask
    return result


def _unreduced(graph: Graph, scalar: Value) -> _Losses | None:
    """Losses whose mean is `scalar`, with equally many for each row."""
    node = scalar.node
    if node is None or node.refusal or scalar.shape:
        return None
    graph.scope = node.scope
    losses = None
    if node.name == "mean":
        x = node.arguments["self"]
        losses = _Losses(graph.cast(x, scalar.dtype))
    elif node.name in _ELEMENTWISE and node.arguments["reduction"] == _MEAN:
        losses = _of_elements(graph, node)
    elif node.name in _OF_CLASSES and node.arguments["reduction"] == _MEAN:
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
    if arguments["weight"] is not None:
        # The divisor is then the sum of the weights, which a mask cannot express.
        return None
    ignored = arguments["ignore_index"]
    mask = graph.add("aten.ne.Scalar", (torch.bool, target.shape), self=target, other=ignored)
    if node.name != "cross_entropy_loss" or x.ndim > 2 or arguments["label_smoothing"]:
        return _Losses(graph.add(node.op, result, **arguments), mask)
    # Our operator can take logits that are split over ranks.
    label = graph.add("aten.mul.Tensor", target.type, self=target, other=mask)
    op = "gradmesh.sparse_categorical_crossentropy"
    return _Losses(graph.add(op, result, x=x, label=label, from_logits=True), mask)


def _combined(graph: Graph, node: Node) -> _Losses | None:
    """A multiple of a mean, or the sum of two, is a mean."""
    if not isinstance(node.arguments["self"], Value) or node.arguments.get("rounding_mode"):
        return None
    first, other = _unreduced(graph, node.arguments["self"]), node.arguments.get("other", 0)
    if first is None:
        return None
    if isinstance(other, int | float):
        values = graph.add(node.op, first.values.type, **node.arguments | {"self": first.values})
        return _Losses(values, first.mask)
    if node.name not in ("add", "sub") or not isinstance(other, Value):
        return None
    second = _unreduced(graph, other)
    if second is None or second.mask is not first.mask:
        return None
    terms = [first.values, second.values]
    if first.mask is None and terms[0].shape != terms[1].shape:
        terms = [_mean_of_each_row(graph, term) for term in terms]
    if terms[0].type != terms[1].type:
        return None
    arguments = node.arguments | {"self": terms[0], "other": terms[1]}
    return _Losses(graph.add(node.op, terms[0].type, **arguments), first.mask)


def _mean_of_each_row(graph: Graph, x: Value) -> Value:
    x = graph.reshape(x, (ROWS, per_row(product(x.shape))))
    return graph.add("aten.mean.dim", (x.dtype, (ROWS,)), self=x, dim=[1], keepdim=False)
