"""Prepares the targets of a CTC loss, for `operators`."""

import torch

from gradmesh.torch_export.conversion.graph import DEVICE, Graph, Value
from gradmesh.torch_export.sizes import ONE


def checked_targets(graph: Graph, scores: Value, targets: Value, lengths: Value) -> Value:
    """Returns `targets` by way of a check, since LibTorch would read the score of any label."""
    targets = _in_rows(graph, targets, lengths) or targets
    if targets.ndim == 2:
        rows, width = targets.shape
        options = {"dtype": None, "layout": None, "device": DEVICE}
        places = graph.add("aten.arange.default", (torch.int64, (width,)), end=width, **options)
        ends = graph.reshape(lengths, (rows, ONE))
        is_real = graph.add("aten.lt.Tensor", (torch.bool, targets.shape), self=places, other=ends)
        targets = graph.add("aten.mul.Tensor", targets.type, self=targets, other=is_real)
    return graph.add(
        "gradmesh.check_range",
        targets.type,
        x=targets,
        smallest=0,
        largest=scores.shape[-1] - 1,
        feature="ctc_loss",
        rule="each target of ctc_loss must be the number of one of its classes",
    )


def _in_rows(graph: Graph, targets: Value, lengths: Value) -> Value | None:
    """Returns padded targets if they are given as `labels[mask]`, with `mask.sum(1)` as lengths."""
    picking, counting = targets.node, lengths.node
    if picking is None or picking.name not in ("index", "masked_select") or counting is None:
        return None
    labels, mask, *others = picking.inputs
    is_mask = mask.dtype == torch.bool and mask.ndim == 2 and mask.shape == labels.shape
    is_counted = counting.op == "aten.sum.dim_IntList" and counting.inputs == [mask]
    if others or not (is_mask and is_counted and counting.arguments["dim"] in ([1], [-1])):
        return None
    flags = graph.cast(mask, torch.int32)
    arguments = {"self": flags, "stable": True, "dim": 1, "descending": True}
    _, order = graph.add_node(
        "aten.sort.stable", arguments, [flags.type, (torch.int64, mask.shape)]
    )
    return graph.add("aten.gather.default", labels.type, self=labels, dim=1, index=order)
