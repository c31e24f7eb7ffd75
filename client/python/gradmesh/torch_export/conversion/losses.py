"""Separates a module's losses from their means, so that the engine can take those globally.

A mean of each rank's mean would be wrong whenever ranks have different numbers of rows or tokens.
The Program therefore returns the unreduced losses where it can, as with reduction="none". Any other
loss function is followed by sums, for which the engine need not gather the function's inputs. For
the same reason, a loss of `x[mask]` becomes a masked loss of all of `x`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from gradmesh.torch_export.conversion.graph import Graph, Node, Value
from gradmesh.torch_export.sizes import ONE, ROWS, per_row, product

_NONE, _MEAN, _SUM = 0, 1, 2
_WHERE = "aten.where.ScalarOther"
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


@dataclass(frozen=True)
class _Selection:
    """The operands of `whole[mask]`. The mask has the leading sizes of the whole."""

    whole: Value
    mask: Value


def without_final_means(graph: Graph, outputs: dict[str, Value]) -> dict[str, Value]:
    """Replaces each output that is a mean by its terms, and adds "NAME_mask" if it has a mask."""
    outputs = _without_selections(graph, outputs)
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


def _without_selections(graph: Graph, outputs: dict[str, Value]) -> dict[str, Value]:
    """Returns the outputs with each loss, sum or mean of `x[mask]` taken over a masked `x`."""
    new: dict[Value, Value] = {}
    for old in graph.needed_for(outputs.values()):
        graph.scope, graph.keeps_precision = old.scope, old.keeps_precision
        results = graph.with_inputs(old, [new.get(x, x) for x in old.inputs])
        node = results[0].node if results else None
        if node and not node.refusal and (masked := _as_masked(graph, node)):
            results = [masked]
        new.update(zip(old.results, results, strict=True))
    return {name: new.get(value, value) for name, value in outputs.items()}


def _as_masked(graph: Graph, node: Node) -> Value | None:
    """Returns the result of a node that reduces a selection, computed without that selection."""
    arguments, result = node.arguments, node.results[0].type
    if node.op in ("aten.mean.default", "aten.sum.default"):
        x = _selection_of(graph, arguments["self"])
        if x is None or x.whole.dtype != result[0] or not result[0].is_floating_point:
            return None
        return _masked_reduction(graph, x, _MEAN if node.name == "mean" else _SUM)
    if node.name not in _ELEMENTWISE | _OF_CLASSES or arguments["reduction"] == _NONE:
        return None
    scores, labels = arguments["self"], arguments["target"]
    x, target = _selection_of(graph, scores), _selection_of(graph, labels)
    if x is None or target is None or x.mask is not target.mask:
        return None
    if node.name in _OF_CLASSES:
        if (scores.ndim, labels.ndim, labels.dtype) != (2, 1, torch.int64):
            return None
        positions = product(x.mask.shape)
        ids = _filled(graph, target, arguments["ignore_index"])
        flat = {
            "self": graph.reshape(_filled(graph, x, 0), (positions, scores.shape[1])),
            "target": graph.reshape(ids, (positions,)),
        }
        return graph.add(node.op, result, **arguments | flat)
    # A weight for each selected element would not fit the whole.
    weights = [each for each in node.inputs if each not in (scores, labels)]
    if x.whole.shape != target.whole.shape or any(
        each.ndim >= scores.ndim and each.shape != (ONE,) for each in weights
    ):
        return None
    wholes = {"self": _filled(graph, x, 0), "target": _filled(graph, target, 0), "reduction": _NONE}
    terms = graph.add(node.op, (result[0], x.whole.shape), **arguments | wholes)
    return _masked_reduction(graph, _Selection(terms, x.mask), arguments["reduction"])


def _selection_of(graph: Graph, x: Value) -> _Selection | None:
    """Returns the operands if `x` is what a mask selects from the rows, perhaps in another type."""
    node = x.node
    if node is None or node.refusal:
        return None
    if node.name in ("_to_copy", "clone", "reshape"):
        source = node.arguments["self"]
        found = _selection_of(graph, source) if source.shape == x.shape else None
        return found and _Selection(graph.cast(found.whole, x.dtype), found.mask)
    if node.name == "masked_select":
        mask = node.arguments["mask"]
    elif node.name == "index" and len(node.arguments["indices"]) == 1:
        (mask,) = node.arguments["indices"]
    else:
        return None
    whole = node.arguments["self"]
    leading = whole.shape[: mask.ndim] if node.name == "index" else whole.shape
    fits = mask.dtype == torch.bool and mask.shape == leading
    return _Selection(whole, mask) if fits and per_row(product(leading)) is not None else None


def _aligned_mask(graph: Graph, x: _Selection) -> Value:
    return graph.reshape(x.mask, x.mask.shape + (ONE,) * (x.whole.ndim - x.mask.ndim))


def _filled(graph: Graph, x: _Selection, fill: int) -> Value:
    """Replaces what is not selected, so that no NaN or bad label there has any effect."""
    mask = _aligned_mask(graph, x)
    return graph.add(_WHERE, x.whole.type, condition=mask, self=x.whole, other=fill)


def _masked_reduction(graph: Graph, x: _Selection, reduction: int) -> Value:
    scalar = x.whole.dtype, ()
    mask = graph.expand(_aligned_mask(graph, x), x.whole.shape)
    terms = _filled(graph, _Selection(x.whole, mask), 0)
    total = graph.add("aten.sum.default", scalar, self=terms, dtype=None)
    if reduction == _SUM:
        return total
    count = graph.add("aten.sum.default", (torch.int64, ()), self=mask, dtype=None)
    return graph.add("aten.div.Tensor", scalar, self=total, other=count)


def _of_masked_mean(node: Node) -> _Losses | None:
    """Recognises `where(mask, x, 0).sum() / mask.sum()`."""
    sums = [x.node.inputs[0] for x in node.inputs if x.node and x.node.op == "aten.sum.default"]
    if node.op != "aten.div.Tensor" or len(sums) != 2:
        return None
    terms, mask = sums
    where = terms.node
    if where is None or where.op != _WHERE or terms.type != (node.results[0].dtype, mask.shape):
        return None
    is_masked = where.arguments["condition"] is mask and where.arguments["other"] == 0
    return _Losses(terms, mask) if is_masked else None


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
    terms = graph.add(_WHERE, terms.type, condition=mask, self=terms, other=0)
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
        losses = _of_masked_mean(node) or _combined(graph, node)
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
