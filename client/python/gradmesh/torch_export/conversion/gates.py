"""Puts gates in front of the sides of a graph's forks, so that a rank computes only one of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradmesh.torch_export.conversion.graph import Node, Value, replaced

# A Side is a fork's condition with one of its two answers.
type _Side = tuple[Value, bool]


def with_gates(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """Returns the nodes with the gates among them. The nodes' arguments are changed in place."""
    if not any(map(_is_join, nodes)):
        return list(nodes)
    needed_on = _sides_that_need(nodes, results)
    # A node is skipped unless all of its sides here are taken.
    runs_on: dict[Node | None, frozenset[_Side]] = {None: frozenset()}
    ordered: list[Node] = []
    for node in nodes:
        inputs = node.inputs
        sources = inputs[:1] if _is_join(node) else inputs
        runs_on[node] = frozenset().union(*(runs_on[each.node] for each in sources))
        # A gate on a variable would hide it from the planner, and one on row numbers from lowering.
        entrance = next((x for x in inputs if not (x.variable or x.holds_row_numbers)), None)
        if entrance and not _is_join(node):
            gated = entrance
            for side in needed_on[node]:
                if side not in runs_on[node] and side[0].node in runs_on:
                    ordered.append(gate := _gate(side, gated, node.scope))
                    gated = gate.results[0]
                    runs_on[node] |= {side}
                    runs_on[gate] = runs_on[node]
            node.arguments = replaced(
                node.arguments, (gated if x is entrance else x for x in inputs)
            )
        ordered.append(node)
    return ordered


def _is_join(node: Node) -> bool:
    return node.op == "gradmesh.choose"


def _sides_that_need(
    nodes: Sequence[Node], results: Iterable[Value]
) -> dict[Node | None, list[_Side]]:
    """Lists, for each node, the sides that must all be taken for a result to depend on it."""
    needed_on: dict[Node | None, list[_Side]] = {value.node: [] for value in results}
    for node in reversed(nodes):
        for n, value in enumerate(node.inputs):
            sides = needed_on[node] + ([(node.inputs[0], n == 1)] if _is_join(node) and n else [])
            needed_on[value.node] = [x for x in needed_on.get(value.node, sides) if x in sides]
    return needed_on


def _gate(side: _Side, x: Value, scope: str) -> Node:
    gate = Node("gradmesh.gate", {"condition": side[0], "side": side[1], "x": x}, scope)
    gate.results = [replace(x, node=gate, feature="", ignored_label=None)]
    return gate
