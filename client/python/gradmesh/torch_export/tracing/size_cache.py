"""Memoizes PyTorch's arithmetic on symbolic sizes, where most of a trace's time would go.

For each tensor, PyTorch multiplies and compares sizes and strides hundreds of times, each time
through SymPy. A trace has few distinct sizes, so here each has one SymNode, and each operation on
SymNodes is computed once. Sizes that depend on a tensor's contents are left to PyTorch.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import sympy
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import FloorDiv

from gradmesh.torch_export.patching import patched
from gradmesh.torch_export.sizes import Size, as_multiple, plain_quotient

# A size with more symbols, numbers and operations than this fixes its lengths at the example's.
# Without a limit, sizes that each layer pads or crops would grow exponentially.
_LONGEST_SIZE = 120

type _Method = Callable[[Any, Any], Any]


@contextmanager
def cached_size_arithmetic(rows: Any) -> Iterator[None]:
    """Caches the operations on sizes in the trace whose symbolic batch size is `rows`."""
    cache = _SizeCache(rows.node)
    names = ("add", "sub", "mul", "sym_min", "sym_max", "and_", "or_")
    methods = {name: getattr(SymNode, name) for name in names}
    methods["mod"] = _with_shortcut(SymNode.mod, operator.mod, _remainder)
    methods["int_floordiv"] = _with_shortcut(SymNode.int_floordiv, operator.floordiv, _quotient)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        relation = partial(_relation, getattr(sympy, name.title()))
        methods[name] = _with_shortcut(getattr(SymNode, name), getattr(operator, name), relation)
    with patched(
        SymNode,
        **{name: cache.memoized(method) for name, method in methods.items()},
        expr=property(_expression),
        maybe_as_int=_maybe_as_int,
        wrap_int=cache.constants(SymNode.wrap_int),
    ):
        yield


class _SizeCache:
    def __init__(self, rows: SymNode) -> None:
        self._rows = rows
        self._environment = rows.shape_env
        self._nodes: dict[Hashable, SymNode] = {}

    def memoized(self, operation: _Method) -> _Method:
        results: dict[tuple[SymNode, SymNode], SymNode] = {}

        def operate(left: Any, right: Any) -> Any:
            # In the module's own code, PyTorch adds the operation to the traced graph. It then
            # calls this function again, with the graph's recording turned off.
            if get_proxy_mode():
                return operation(left, right)
            if (result := results.get((left, right))) is None:
                result = operation(left, right)
                if result.shape_env is self._environment and result.hint is not None:
                    result = results[left, right] = self._shared(result)
            return result

        return operate

    def constants(self, wrap: _Method) -> _Method:
        nodes: dict[int, SymNode] = {}

        def wrap_once(node: Any, number: int) -> Any:
            if node.shape_env is not self._environment:
                return wrap(node, number)
            return nodes.get(number) or nodes.setdefault(number, wrap(node, number))

        return wrap_once

    def _shared(self, node: Any) -> SymNode:
        """Returns the one SymNode that stands for the new `node` and for all equal to it."""
        if node.pytype is int:
            node._expr, node._current = as_multiple(node.expr), None
            if len(list(sympy.preorder_traversal(node.expr))) > _LONGEST_SIZE:
                for length in sorted(node.expr.free_symbols - {self._rows.expr}, key=str):
                    self._environment.evaluate_expr(length)
        return self._nodes.setdefault((node.expr, node.pytype, node.hint, node.constant), node)


def _with_shortcut(
    method: _Method, on_numbers: _Method, on_sizes: Callable[[Size, Size], sympy.Basic | None]
) -> _Method:
    """Returns a form of a SymNode's `method` that tries `on_sizes` first."""

    def operate(left: Any, right: Any) -> Any:
        if type(left.hint) is not int or type(right.hint) is not int or get_proxy_mode():
            return method(left, right)
        hint = on_numbers(left.hint, right.hint)
        if (result := on_sizes(left.expr, right.expr)) is None:
            return method(left, right)
        return SymNode(result, left.shape_env, type(hint), hint)

    return operate


def _relation(kind: Any, left: Size, right: Size) -> sympy.Basic:
    """Builds a relation without SymPy's search for a proof, since the example decides it anyway."""
    if left == right:
        return kind(0, 0)
    return kind(left, right, evaluate=left.is_Integer and right.is_Integer)


def _remainder(size: Size, divisor: Size) -> Size | None:
    return None if plain_quotient(size, divisor) is None else sympy.S.Zero


def _quotient(size: Size, divisor: Size) -> Size | None:
    """Also merges nested divisions, such as those of a stack of strided convolutions."""
    if (exact := plain_quotient(size, divisor)) is not None:
        return exact
    offset, inner = size.as_coeff_Add()
    if isinstance(inner, FloorDiv) and divisor.is_Integer and divisor > 0:
        base, unit = inner.args
        if unit.is_Integer and unit > 0:
            return FloorDiv(base + offset * unit, unit * divisor)
    return None


def _expression(node: Any) -> Any:
    """Returns SymNode.expr, which changes only when the ShapeEnv learns that sizes are equal."""
    version = node.shape_env._version_counter
    known = node.__dict__.get("_current")
    if known is None or known[0] != version:
        expression = node.shape_env.replace(node._expr)
        number = int(expression) if node.pytype is int and expression.is_number else None
        known = node._current = version, expression, number
    return known[1]


def _maybe_as_int(node: Any) -> Any:
    _expression(node)
    return node._current[2]
