"""Makes a `gradmesh.custom_gradient` node of each backward pass that `autograd_functions` traced.

The nodes that depend on the incoming gradients move into the node's own graph. All else that the
backward pass reads is computed by the Program itself, in training only, and is saved for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.node import map_aggregate

from gradmesh.errors import ExportError
from gradmesh.torch_export.conversion.graph import Node, Value, leaves
from gradmesh.torch_export.conversion.linearity import is_linear, is_zero
from gradmesh.torch_export.conversion.operators import Call, Translation
from gradmesh.torch_export.conversion.program import write_program
from gradmesh.torch_export.sizes import Size
from gradmesh.v1 import program_pb2 as pb

_ESCAPED = "a backward pass that stores its gradient, or branches on it"


@dataclass(frozen=True, eq=False)
class Backward:
    """The backward pass of one node. The values in it are not those of the outer graph."""

    # Messages use this name, which is that of the Function.
    name: str
    # These stand for the gradients of the node's results, then for its saved tensors and numbers.
    sources: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    message: pb.Graph

    def __repr__(self) -> str:
        """Graph tells arguments apart by this."""
        return repr(self.message.SerializeToString(deterministic=True))


def _incoming_gradient(call: Call) -> Value:
    """Makes a placeholder, which the Program cannot hold if anything else turns out to read it."""
    graph = call.graph
    arguments = {"result": graph.detach(call.x), "place": graph.next_place(call.op)}
    return graph.add_node("gradmesh.refused", arguments, call.types, _ESCAPED)[0]


def _custom_gradient(call: Call) -> list[Value]:
    graph, incoming = call.graph, call["incoming"]
    results = [graph.detach(x) for x in call["results"]]
    wanted = [
        (x, gradient)
        for x, gradient in zip(call["inputs"], call["outgoing"], strict=True)
        if x.has_gradient and not is_zero(gradient)
    ]
    if not wanted:
        return results
    inputs, outputs = map(list, zip(*wanted, strict=True))
    dependent, nodes = set(incoming), []
    for node in graph.needed_for(outputs):
        if not dependent.isdisjoint(node.inputs):
            nodes.append(node)
            dependent.update(node.results)
    read = [*(x for node in nodes for x in node.inputs), *outputs]
    outside = [x for x in dict.fromkeys(read) if x not in dependent]
    saved, numbers = ([x for x in outside if x.is_number == kind] for kind in (False, True))
    items = (item for node in nodes for item in leaves(node.arguments.values()))
    sizes = list(dict.fromkeys(filter(_varies, items)))
    arguments: dict[str, Any] = {
        "results": results,
        "inputs": inputs,
        "saved": [graph.detach(x) for x in saved],
        "sizes": [*numbers, *sizes],
        "is_linear": is_linear(incoming, nodes, outputs),
        "place": graph.next_place(call.op),
    }
    refusal = ""
    try:
        message = _write([*incoming, *saved, *numbers], sizes, nodes, outputs)
        copies = _copied(
            [*incoming, *saved, *numbers], nodes, outputs, lambda x: Value(*x.type), {}
        )
        arguments["backward"] = Backward(call["name"], *copies, message)
    except ExportError as error:
        cause = str(error).removeprefix("these operators are not allowed: ")
        refusal = f"the backward pass of {call['name']}, with {cause}"
    attached = graph.add_node("gradmesh.custom_gradient", arguments, call.types, refusal)
    return [
        graph.add("gradmesh.by_mode", plain.type, training=x, evaluation=plain)
        for x, plain in zip(attached, results, strict=True)
    ]


def _varies(item: object) -> bool:
    return isinstance(item, sympy.Expr) and not item.is_number


def _copied(
    sources: Sequence[Value],
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    copy_of: Callable[[Value], Value],
    sizes: dict[Size, Value],
) -> tuple[list[Value], list[Node], list[Value]]:
    """Copies a part of the graph, and replaces `sizes` in the arguments of its nodes."""
    values = {x: copy_of(x) for x in sources}

    def replaced(item: Any) -> Any:
        if isinstance(item, Value):
            return values[item]
        return sizes.get(item, item) if _varies(item) else item

    copies = []
    for node in nodes:
        arguments = {name: map_aggregate(x, replaced) for name, x in node.arguments.items()}
        # Our other operators need the batch or the variables, which a backward graph cannot see.
        is_allowed = node.op.startswith("aten.") or node.op == "gradmesh.linear"
        refusal = node.refusal or ("" if is_allowed else f"{node.name} of a gradient")
        copy = Node(node.op, arguments, node.scope, refusal=refusal)
        for result in node.results:
            values[result] = copy_of(result)
            values[result].node = copy
            copy.results.append(values[result])
        copies.append(copy)
    return [values[x] for x in sources], copies, [values[x] for x in outputs]


def _write(
    sources: Sequence[Value], sizes: Sequence[Size], nodes: Sequence[Node], outputs: Sequence[Value]
) -> pb.Graph:
    """Writes a graph that takes its sizes as inputs. Nothing reads its shapes, so it has none."""
    numbers = {size: Value(torch.int64, ()) for size in sizes}
    sources, nodes, outputs = _copied(
        sources, nodes, outputs, lambda x: Value(x.dtype, ()), numbers
    )
    inputs = [*sources, *numbers.values()]
    for position, value in enumerate(inputs):
        value.feature = str(position)
    by_position = {str(position): value for position, value in enumerate(outputs)}
    return write_program([], inputs, nodes, by_position, {}, []).graph


TRANSLATIONS: dict[str, Translation] = {
    "gradmesh.incoming_gradient": _incoming_gradient,
    "gradmesh.custom_gradient": _custom_gradient,
}
