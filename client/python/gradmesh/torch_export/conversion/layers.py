"""Translates PyTorch's layer operators to gradmesh's own, for `convert`.

The engine can shard these operators, or runs them consistently across ranks: linear, embedding
lookup, dropout, attention and batch norm. A translation that returns None does not apply.
"""

import torch

from gradmesh.torch_export.conversion.graph import Graph, Value
from gradmesh.torch_export.conversion.operators import Call, Translation
from gradmesh.torch_export.sizes import ONE, Shape, Size
from gradmesh.torch_export.tracing.float64 import narrowed


def _linear(call: Call) -> Value:
    return call.graph.add(
        "gradmesh.linear",
        call.type,
        x=call.x,
        weight=call["weight"],
        bias=call["bias"],
        transposed=True,
    )


def _addmm(call: Call) -> Value | None:
    """Recognizes a linear layer that is written as addmm, as GPT-2's Conv1D is."""
    bias, x, weight = call.x, call["mat1"], call["mat2"]
    if not (
        weight.variable and bias.shape == weight.shape[1:] and call["beta"] == call["alpha"] == 1
    ):
        return None
    return call.graph.add(
        "gradmesh.linear", call.type, x=x, weight=weight, bias=bias, transposed=False
    )


def _embedding(call: Call) -> Value:
    if call["scale_grad_by_freq"]:
        return call.refuse("with scale_grad_by_freq")
    ids = call.graph.cast(call["indices"], torch.int64)
    table, (dtype, shape) = narrowed(call.graph, call.x), call.type
    rows = call.graph.add(
        "gradmesh.lookup",
        (table.dtype, shape),
        table=table,
        ids=ids,
        frozen_row=call["padding_idx"],
    )
    return call.graph.cast(rows, dtype)


def _max_norm(call: Call) -> Value:
    return call.refuse(
        "for `max_norm`, which rewrites the table; leave that out, and scale the vectors that the "
        "layer returns, as with `y.renorm(2, 0, max_norm)` for a matrix"
    )


def _dropped(call: Call, x: Value) -> Value:
    arguments = {"x": x, "rate": float(call["p"])}
    acts = call["train"] and call["p"] > 0
    return call.graph.add_modal("gradmesh.dropout", x.type, arguments, "rate", acts) or x


def _times_mask(call: Call, shape: Shape) -> Value:
    x = call.x
    ones = call.graph.full((x.dtype, shape), 1)
    kept = _dropped(call, ones)
    return x if kept is ones else call.graph.add("aten.mul.Tensor", x.type, self=x, other=kept)


def _dropout(call: Call) -> Value:
    # The engine's kernel would round float64 to float32, so it is used only to draw the mask.
    x = call.x
    return _times_mask(call, x.shape) if x.dtype == torch.float64 else _dropped(call, x)


def _channel_dropout(call: Call) -> Value:
    return _times_mask(call, call.x.shape[:2] + (ONE,) * (call.x.ndim - 2))


def _repeat_kv_heads(graph: Graph, x: Value, heads: Size) -> Value:
    """Repeats each key or value head for its group of query heads (grouped-query attention)."""
    *batch, groups, length, width = x.shape
    if groups == heads:
        return x
    x = graph.add(
        "aten.unsqueeze.default",
        (x.dtype, (*batch, groups, ONE, length, width)),
        self=x,
        dim=len(batch) + 1,
    )
    x = graph.expand(x, (*batch, groups, heads // groups, length, width))
    return graph.reshape(x, (*batch, heads, length, width))


def _attention(call: Call) -> Value:
    graph, query, key, value = call.graph, call["query"], call["key"], call["value"]
    if call["enable_gqa"]:
        key, value = (_repeat_kv_heads(graph, each, query.shape[-3]) for each in (key, value))
    rate = float(call["dropout_p"])
    arguments = {"query": query, "key": key, "value": value, "mask": call["attn_mask"]}
    arguments |= {"dropout_rate": rate, "causal": call["is_causal"], "scale": call["scale"]}
    op = "gradmesh.attention"
    dropping = graph.add_modal(op, call.type, arguments, "dropout_rate", acts=rate > 0)
    return dropping or graph.add(op, call.type, **arguments | {"dropout_rate": 0.0})


def _batch_norm(call: Call) -> Value:
    graph = call.graph
    x, gamma, beta, mean, variance = (
        call[name] for name in ("input", "weight", "bias", "running_mean", "running_var")
    )
    if not (mean and mean.variable and variance and variance.variable):
        return call.refuse("with running statistics that are not buffers")
    if call["training"] and not graph.is_training:
        return call.refuse("with the batch's statistics in evaluation")
    arguments = {"x": x, "gamma": gamma, "beta": beta}
    arguments |= {"moving_mean": mean, "moving_variance": variance, "mask": None, "axis": 1}
    arguments |= {"momentum": 1.0 - call["momentum"], "epsilon": float(call["eps"])}
    arguments |= {"frozen": False, "unbiased": True}
    op = "gradmesh.batch_norm"
    learning = graph.add_modal(op, x.type, arguments, "frozen", acts=call["training"])
    return learning or graph.add(op, x.type, **arguments | {"frozen": True})


TRANSLATIONS: dict[str, Translation] = {
    "linear": _linear,
    "addmm": _addmm,
    "embedding": _embedding,
    "embedding_renorm": _max_norm,
    "dropout": _dropout,
    "feature_dropout": _channel_dropout,
    "scaled_dot_product_attention": _attention,
    "batch_norm": _batch_norm,
}
