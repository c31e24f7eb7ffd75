"""Follows the rows of the batch through a graph, and marks the nodes that mix them.

A node is safe only if a rule shows that, run on some of the rows, it gives those rows of what it
gives for all. Anything else that touches rows or their number mixes.
"""

from collections.abc import Iterable, Iterator

import sympy

from gradmesh.torch_export.conversion.graph import Node, Rows, Value, leaves
from gradmesh.torch_export.conversion.row_rules import RULES, Use
from gradmesh.torch_export.sizes import ONE, ROWS, per_row
from gradmesh.v1.operators_pb2 import Trait


def track_rows(nodes: Iterable[Node], outputs: Iterable[Value]) -> None:
    for node in nodes:
        uses = list(_uses(node))
        if _numbers_the_rows(node):
            node.results[0].holds_row_numbers = True
            rows: Rows | None = Rows(0, ONE)
        elif uses or _counts_rows(node) or any(map(_row_dimensions, node.results)):
            rows = _rows_of_results(node, uses)
            node.mixes_rows = rows is None
        else:
            # Batch statistics count the elements of the global batch by its rows.
            node.mixes_rows = (
                Trait.BATCH_STATISTICS in node.definition.traits and not node.arguments["frozen"]
            )
            continue
        for result in node.results:
            result.rows = rows or _apparent_rows(result)
        if rows and Trait.KEEPS_ROW_NUMBERS in node.definition.traits and uses:
            node.results[0].holds_row_numbers = uses[0].value.holds_row_numbers
    for output in outputs:
        if output.holds_row_numbers and output.node:
            output.node.mixes_rows = True


def _uses(node: Node) -> Iterator[Use]:
    for name, argument in node.arguments.items():
        for position, item in enumerate(leaves([argument])):
            if isinstance(item, Value) and item.rows:
                yield Use(node, name, position, item, item.rows)


def _row_dimensions(value: Value) -> list[int]:
    return [dimension for dimension, size in enumerate(value.shape) if size.has(ROWS)]


def _apparent_rows(value: Value) -> Rows | None:
    even = [d for d in _row_dimensions(value) if per_row(value.shape[d]) is not None]
    return Rows(even[0], ONE) if even else None


def _numbers_the_rows(node: Node) -> bool:
    given = node.arguments
    bounds = given.get("start", 0), given.get("end"), given.get("step", 1)
    return node.name == "arange" and bounds == (0, ROWS, 1)


def _counts_rows(node: Node) -> bool:
    """Returns whether a node takes B as a number, or a tensor with no even part for each row."""
    arguments = [
        item for name, item in node.arguments.items() if name != node.definition.size_argument
    ]
    return any(
        isinstance(item, sympy.Expr) and item.has(ROWS) for item in leaves(arguments)
    ) or any(_row_dimensions(value) and not value.rows for value in node.inputs)


def _rows_of_results(node: Node, uses: list[Use]) -> Rows | None:
    if _counts_rows(node):
        return None
    if uses:
        found = {_follow(use) for use in uses}
        rows = found.pop() if len(found) == 1 else None
    else:
        rows = _apparent_rows(node.results[0]) if node.definition.size_argument else None
    fits = rows and all(
        _row_dimensions(result) == [rows.dimension]
        and per_row(result.shape[rows.dimension]) is not None
        for result in node.results
    )
    return rows if fits else None


def _follow(use: Use) -> Rows | None:
    rule = RULES.get(use.node.definition.name)
    if rule is None or (use.value.holds_row_numbers and not _may_take_row_numbers(use)):
        return None
    outcome = rule(use)
    if not isinstance(outcome, int):
        return outcome
    shape = use.result.shape
    is_unchanged = 0 <= outcome < len(shape) and (
        sympy.expand(shape[outcome] - use.value.shape[use.dim]) == 0
    )
    return Rows(outcome, use.rows.rounds) if is_unchanged else None


def _may_take_row_numbers(use: Use) -> bool:
    if use.name == "indices":
        return bool(use["self"].rows == Rows(use.position, ONE))
    return Trait.KEEPS_ROW_NUMBERS in use.node.definition.traits
