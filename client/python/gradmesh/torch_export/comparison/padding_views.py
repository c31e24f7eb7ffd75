"""Copies a Program with other outputs, which show padding.py where padding has an effect."""

from collections.abc import Iterable, Mapping

from gradmesh.torch_export.registry import definition_of, values_in
from gradmesh.v1.operators_pb2 import Trait
from gradmesh.v1.program_pb2 import Graph, Program

_PARTS_OF_LOSS_NAMES = ("loss", "entropy", "kl_div", "log_softmax")


def with_inputs_of_mixing(program: Program) -> Program:
    """Adds the values of single rows that are mixed, such as embeddings, to the outputs.

    A scalar loss can hide a change in those, if it is saturated or takes only the hardest pair.
    """
    graph = program.graph
    mixed = {
        value for node in graph.nodes if node.mixes_rows for value in values_in(node.arguments)
    }
    of_rows = [
        value
        for value in sorted(mixed - _inside_branches(graph))
        if [size.symbol for size in graph.values[value].shape if size.symbol] == ["B"]
    ]
    return _with_outputs(program, graph.outputs, of_rows) if of_rows else program


def before_losses(program: Program) -> Program | None:
    """Replaces the outputs that follow from a loss function by the scores that it takes.

    Returns None if the module has no such function.
    """
    graph = program.graph
    scores, later, reshaped_from = list[int](), set[int](), dict[int, int]()
    for node in graph.nodes:
        name, inputs = node.op.split(".")[1], values_in(node.arguments)
        if name == "reshape" and any("*" in d.symbol for d in graph.values[node.results[0]].shape):
            # Padded positions cannot be told once they are merged with the rows.
            reshaped_from[node.results[0]] = reshaped_from.get(inputs[0], inputs[0])
        if not later.isdisjoint(inputs):
            later.update(node.results)
        elif any(part in name for part in _PARTS_OF_LOSS_NAMES):
            scores.append(reshaped_from.get(inputs[0], inputs[0]))
            later.update(node.results)
    if not scores or not _inside_branches(graph).isdisjoint(scores):
        return None
    losses = {name for name, value in graph.outputs.items() if value in later}
    others = {n: x for n, x in graph.outputs.items() if n.removesuffix("_mask") not in losses}
    return _with_outputs(program, others, scores)


def _inside_branches(graph: Graph) -> set[int]:
    """Returns the values that a run may leave out."""
    inside = set[int]()
    for node in graph.nodes:
        traits = definition_of(node.op).traits
        is_gated = Trait.STARTS_BRANCH in traits or not inside.isdisjoint(values_in(node.arguments))
        if is_gated and Trait.JOINS_BRANCHES not in traits:
            inside.update(node.results)
    return inside


def _with_outputs(program: Program, named: Mapping[str, int], others: Iterable[int]) -> Program:
    copy = Program()
    copy.CopyFrom(program)
    copy.graph.outputs.clear()
    copy.graph.outputs.update({**named, **{f"value {value}": value for value in others}})
    return copy
