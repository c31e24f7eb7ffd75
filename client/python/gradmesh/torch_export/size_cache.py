"""Memoizes PyTorch's arithmetic on symbolic sizes, where most of a trace's time would go.

For each tensor, PyTorch multiplies and compares sizes and strides hundreds of times, each time
through SymPy. A trace has few distinct sizes, so here each has one SymNode, and each operation on
SymNodes is computed once. Sizes that depend on a tensor's contents are left to PyTorch.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

from gradmesh.torch_export.patching import patched
from gradmesh.torch_export.sizes import as_multiple

_ARITHMETIC = "add sub mul mod int_floordiv floordiv sym_min sym_max and_ or_ sym_and sym_or"
_COMPARISONS = {
    "eq": sympy.Eq,
    "ne": sympy.Ne,
    "lt": sympy.Lt,
    "le": sympy.Le,
    "gt": sympy.Gt,
    "ge": sympy.Ge,
}


@contextmanager
def cached_size_arithmetic(environment: Any) -> Iterator[None]:
    """Caches the operations on the sizes of one ShapeEnv while the body runs."""
    cache = _SizeCache(environment)
    methods = {name: cache.memoized(getattr(SymNode, name)) for name in _ARITHMETIC.split()}
    methods |= {name: cache.memoized(_comparison(name)) for name in _COMPARISONS}
    with patched(
        SymNode,
        **methods,
        expr=property(_expression),
        maybe_as_int=_maybe_as_int,
        wrap_int=cache.constants(SymNode.wrap_int),
    ):
        yield


class _SizeCache:
    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._nodes: dict[Hashable, SymNode] = {}

    def memoized(self, operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        results: dict[tuple[SymNode, SymNode], SymNode] = {}

        def operate(left: Any, right: Any) -> Any:
            # In the module's own code, an operation is also added to the traced graph.
            if get_proxy_mode():
                return operation(left, right)
            if (result := results.get((left, right))) is None:
                result = operation(left, right)
                if result.shape_env is self._environment and result.hint is not None:
                    if result.pytype is int and result.expr.is_Add:
                        result._expr, result._current = as_multiple(result.expr), None
                    key = result.expr, result.pytype, result.hint, result.constant
                    result = results[left, right] = self._nodes.setdefault(key, result)
            return result

        return operate

    def constants(self, wrap: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
        nodes: dict[int, SymNode] = {}

        def wrap_once(node: Any, number: int) -> Any:
            if node.shape_env is not self._environment:
                return wrap(node, number)
            return nodes.get(number) or nodes.setdefault(number, wrap(node, number))

        return wrap_once


def _comparison(name: str) -> Callable[[Any, Any], Any]:
    """Builds a relation without SymPy's search for a proof, since the example decides it anyway."""
    original, relation = getattr(SymNode, name), _COMPARISONS[name]

    def compare(left: Any, right: Any) -> Any:
        if type(left.hint) is not int or type(right.hint) is not int or get_proxy_mode():
            return original(left, right)
        first, second = left.expr, right.expr
        holds = getattr(left.hint, f"__{name}__")(right.hint)
        if first == second or (first.is_Integer and second.is_Integer):
            fact = sympy.true if holds else sympy.false
        else:
            fact = relation(first, second, evaluate=False)
        return SymNode(fact, left.shape_env, bool, holds)  # type: ignore[no-untyped-call]

    return compare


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
