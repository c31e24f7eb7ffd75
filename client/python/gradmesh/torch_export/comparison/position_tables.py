"""Finds the longest rows that a Program's tables of position embeddings can hold.

Tracing makes no guard for an index, so a longer row would otherwise fail in the middle of a job.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping

import sympy
import torch
from torch import Tensor

from gradmesh.torch_export.comparison.evaluator import TooLargeError, evaluate
from gradmesh.torch_export.comparison.padding import padded_lengths
from gradmesh.torch_export.conditions import InputSizes, Sizes
from gradmesh.torch_export.registry import values_in
from gradmesh.torch_export.sizes import ROWS, Size
from gradmesh.torch_export.tracing.assumptions import Assumption, Cause
from gradmesh.v1.program_pb2 import Node, Program


def table_limits(
    program: Program, values: Mapping[str, Tensor], input_sizes: InputSizes, base: Sizes
) -> Iterator[Assumption]:
    """Yields a bound for each length from which alone a lookup computes its ids."""
    for node in _lookups_by_position(program):
        table = program.graph.values[node.arguments[0].value]
        ids = Program(graph=program.graph, variables=program.variables)
        ids.graph.ClearField("checks")
        ids.graph.outputs.clear()
        ids.graph.outputs["ids"] = node.arguments[1].value
        rows = table.shape[0].size
        for length in padded_lengths(input_sizes):
            if longest := _longest(ids, rows, values, input_sizes, base, length):
                place = f"the {rows} rows of {table.variable}"
                yield Assumption(sympy.Le(length, longest), place, Cause.CHECK)


def _lookups_by_position(program: Program) -> Iterator[Node]:
    """Yields the lookups whose ids depend on sizes, but on no input's values and no weights."""
    graph = program.graph
    weights = {each.name for each in program.variables if not each.contents}
    from_data = {n for n, x in enumerate(graph.values) if x.feature or x.variable in weights}
    seen = set()
    for node in graph.nodes:
        used = values_in(node.arguments)
        if node.op != "aten.sym_size.int" and not from_data.isdisjoint(used):
            from_data.update(node.results)
        if node.op == "gradmesh.lookup" and (pair := frozenset(used)) not in seen:
            seen.add(pair)
            table, ids = (each.value for each in node.arguments[:2])
            varies = any(size.symbol for size in graph.values[ids].shape)
            if ids not in from_data and varies and graph.values[table].variable:
                yield node


def _longest(
    program: Program,
    rows: int,
    values: Mapping[str, Tensor],
    input_sizes: InputSizes,
    base: Sizes,
    length: Size,
) -> int | None:
    """Returns the longest `length` whose ids are below `rows`, or None if there is no bound."""

    def overflows(n: int) -> bool:
        sizes = {**base, ROWS: 1, length: n}
        inputs = {
            name: torch.zeros(()).expand([int(sizes.get(size, size)) for size in shape])
            for name, shape in input_sizes.shapes.items()
        }
        try:
            ids = evaluate(program, values, inputs, training=False).outputs["ids"]
        except (RuntimeError, IndexError, TooLargeError):
            return False
        return bool((ids >= rows).any())

    # Positions may start at an offset, which makes the bound smaller, or be shifted by one.
    lengths = range(base[length], rows + 3)
    if not lengths or not overflows(lengths[-1]):
        return None
    return lengths[bisect_left(lengths, True, key=overflows)] - 1
