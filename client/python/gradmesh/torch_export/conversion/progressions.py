"""Simplifies indexing by arithmetic progressions, such as arange(B) * T, for `operators`.

Each function returns a value that equals the call's result but keeps rows apart, or else None.
"""

import sympy
import torch

from gradmesh.torch_export.conversion.graph import Graph, TensorType, Value
from gradmesh.torch_export.sizes import ONE, ROWS, Size, per_row, product

_KEEP_THE_ORDER = ("_to_copy", "reshape", "squeeze", "unsqueeze")


def progression(x: object) -> tuple[Size, Size] | None:
    """Returns (start, step) if the elements of `x` are start, start + step and so on."""
    if not isinstance(x, Value) or x.node is None or x.dtype not in (torch.int32, torch.int64):
        return None
    name, given = x.node.name, x.node.arguments
    # A number that was read from a tensor is known only while the Program runs.
    if any(each.is_number for each in x.node.inputs):
        return None
    source, other = given.get("self"), given.get("other")
    if name == "arange":
        return sympy.sympify(given.get("start", 0)), sympy.sympify(given.get("step", 1))
    if name == "cumsum" and x.ndim == 1 and source and source.node and source.node.name == "full":
        step = None if source.node.inputs else sympy.sympify(source.node.arguments["fill_value"])
        return (step, step) if step is not None and step.is_integer else None
    is_by_number = isinstance(other, int | sympy.Expr) and given.get("alpha", 1) == 1
    if not (name in _KEEP_THE_ORDER or (name in ("add", "sub", "mul") and is_by_number)):
        return None
    if (found := progression(source)) is None or name in _KEEP_THE_ORDER:
        return found
    start, step = found
    if name == "mul":
        return start * other, step * other
    return start + other if name == "add" else start - other, step


def is_identity(index: Value, size: Size) -> bool:
    return index.shape == (size,) and progression(index) == (0, 1)


def is_always_true(condition: Value) -> bool:
    """Recognizes `(a == b).all()` for two equal progressions."""
    if condition.node is None or condition.node.op != "aten.all.default":
        return False
    test = condition.node.arguments["self"].node
    if test is None or test.op != "aten.eq.Tensor":
        return False
    first, second = test.arguments["self"], test.arguments["other"]
    found = progression(first)
    return found is not None and found == progression(second) and first.shape == second.shape


def within_rows(graph: Graph, x: Value, index: Value, result: TensorType) -> Value | None:
    """Computes `x[arange(B) * T + i]`, where `x` has B*T entries, from each row's own T entries.

    An `i` that leaves its row is then an index out of range.
    """
    while index.node and index.node.name == "reshape":
        index = index.node.arguments["self"]
    length, node = per_row(x.shape[0]), index.node
    # With one entry for each row, `i` can only be meant to reach other rows.
    if length in (None, 1) or index.shape[:1] != (ROWS,):
        return None
    if node is None or node.op != "aten.add.Tensor":
        return None
    terms = [node.arguments["self"], node.arguments["other"]]
    column = (ROWS, *[ONE] * (index.ndim - 1))
    starts = [t for t in terms if progression(t) == (0, length) and t.shape == column]
    if not starts or node.arguments["alpha"] != 1:
        return None
    terms.remove(starts[0])
    if isinstance(terms[0], Value):
        local = graph.expand(graph.cast(terms[0], torch.int64), index.shape)
    elif isinstance(terms[0], int) and terms[0] < 0:
        return None
    else:
        local = graph.full((torch.int64, index.shape), terms[0])
    shape = ROWS, product(index.shape[1:]), product(x.shape[1:])
    local = graph.expand(graph.reshape(local, (*shape[:2], ONE)), shape)
    by_rows = graph.reshape(x, (ROWS, length, shape[2]))
    picked = graph.add("aten.gather.default", (x.dtype, shape), self=by_rows, dim=1, index=local)
    return graph.reshape(picked, result[1])
