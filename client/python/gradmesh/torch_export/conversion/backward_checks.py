"""Decides whether each traced backward pass is right on a rank's own rows, for `assemble`.

A rank has the whole gradient of its own rows. Of a value without rows, and of one that is computed
on the global batch, it has only a term, and the ranks add up those terms later. That is right only
if all that comes between is linear.
"""

from collections.abc import Iterable

from gradmesh.torch_export.conversion.backward_graph import Backward
from gradmesh.torch_export.conversion.graph import Node, Value
from gradmesh.torch_export.conversion.linearity import is_linear_in, is_zero
from gradmesh.torch_export.conversion.rows import track_rows
from gradmesh.torch_export.sizes import ROWS

_CONTRACTIONS = ("bmm", "dot", "matmul", "mm", "mv")


def check_backward_passes(nodes: Iterable[Node]) -> None:
    """Marks the nodes whose backward pass mixes rows, and refuses those that would be wrong.

    `track_rows` must have run on the nodes.
    """
    for node in nodes:
        if node.op != "gradmesh.custom_gradient" or node.refusal:
            continue
        backward = node.arguments["backward"]
        node.mixes_rows = node.mixes_rows or not _keeps_rows_apart(node, backward)
        if not node.arguments["is_linear"] and (node.mixes_rows or not node.results[0].rows):
            node.refusal = (
                f"the backward pass of {backward.name}, which is not linear in the gradient and so "
                "must work on each row of the batch alone; to clip the gradients of weights, use "
                "the optimizer's clipping"
            )


def _keeps_rows_apart(node: Node, backward: Backward) -> bool:
    """Returns whether each gradient is that of the rank's own rows, or its term of a sum."""
    given = [*node.arguments["results"], *node.arguments["saved"]]
    zeros = set()
    for source, value in zip(backward.sources, given, strict=False):
        source.rows, source.holds_row_numbers = value.rows, value.holds_row_numbers
        if is_zero(value):
            zeros.add(source)
    track_rows(backward.nodes, [])
    # Each rank has a term of these values. All other values are whole, or else `mixed`.
    terms = {x for x in backward.sources[: len(node.results)] if not x.rows}
    mixed: set[Value] = set()
    for step in backward.nodes:
        if not mixed.isdisjoint(step.inputs):
            mixed.update(step.results)
        elif not terms.isdisjoint(step.inputs):
            is_plain = not step.mixes_rows and not any(x.rows for x in step.results)
            (terms if is_plain and is_linear_in(step, terms | zeros) else mixed).update(
                step.results
            )
        elif step.mixes_rows:
            (terms if _sums_over_rows(step) else mixed).update(step.results)
    return all(
        gradient not in mixed and gradient.rows == x.rows and (x.rows or gradient in terms)
        for x, gradient in zip(node.arguments["inputs"], backward.outputs, strict=True)
    )


def _sums_over_rows(step: Node) -> bool:
    """Returns whether the node's result is the sum of what it gives for each row."""
    rows = [x.rows for x in step.inputs]
    if any(size.has(ROWS) for size in step.results[0].shape) or not all(rows):
        return False
    is_paired = len({each.rounds for each in rows if each}) == 1
    return step.name == "sum" or (step.name in _CONTRACTIONS and is_paired)
