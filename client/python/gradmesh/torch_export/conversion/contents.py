"""Converts what a trace has read from the contents of tensors: sizes, numbers and conditions.

A size such as that of `x[mask]` gets a symbol like `U1(B*T)`, which stands in shapes. Where a node
takes such a size as an argument, the graph reads it from the tensor that first had it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce

import sympy
import torch

from gradmesh.torch_export.conversion.graph import DEVICE, Arguments, Graph, Value, leaves
from gradmesh.torch_export.sizes import ONE, Size, SizeNames, product, spell

_TESTS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_FLAG = (torch.bool, ())


class ContentSizes:
    """Names the sizes of one trace that do not follow from the shapes of its inputs."""

    def __init__(self, graph: Graph, names: SizeNames) -> None:
        self._graph = graph
        self._names = names
        self._counts: Counter[Hashable] = Counter()
        self._bounds: dict[Size, Size] = {}

    def name_sizes(self, traced: object, arguments: Arguments) -> None:
        """Names the sizes that a node's results are the first to have."""
        tensors = [each for each in leaves([traced]) if isinstance(each, torch.Tensor)]
        for size in (size for tensor in tensors for size in tensor.shape):
            if self._is_new(size):
                inputs = [each for each in leaves(arguments.values()) if isinstance(each, Value)]
                bound = self._estimate(inputs)
                name = self._name(size, spell(bound), integer=True, nonnegative=True)
                self._bounds[name] = bound

    def note_sources(self, results: Iterable[Value]) -> None:
        """Records the results from which the sizes that have just been named are read."""
        for value in results:
            for dimension, size in enumerate(value.shape):
                if size in self._bounds and size not in self._graph.numbers:
                    arguments = {"self": value, "dim": dimension}
                    self._graph.numbers[size] = self._graph.number("aten.sym_size.int", arguments)

    def read(self, traced: torch.SymInt | torch.SymFloat | torch.SymBool, x: Value) -> None:
        """Makes `traced` stand for the only element of `x`, as `x.item()` does."""
        for symbol in traced.node.expr.free_symbols:
            if self._is_new(symbol):
                is_real = x.dtype.is_floating_point
                name = self._name(symbol, "1", **{"real" if is_real else "integer": True})
                dtype = torch.float64 if is_real else torch.int64
                source = self._graph.detach(x) if is_real else self._graph.cast(x, dtype)
                self._graph.numbers[name] = self._graph.number(
                    "aten.item.default", {"self": source}, dtype
                )

    def _is_new(self, size: object) -> bool:
        return not isinstance(size, int) and not self._names.is_known(self._names.traced(size))

    def _name(self, size: object, bound: str, **assumptions: bool) -> Size:
        # Counting from the last fork gives a size one name in traces that differ before that.
        place = self._graph.scope, self._graph.fork
        self._counts[place] += 1
        name = sympy.Symbol(
            f"U{self._graph.number_of((place, self._counts[place]))}({bound})", **assumptions
        )
        self._names.learn(self._names.traced(size), name)
        return name

    def _estimate(self, inputs: Sequence[Value]) -> Size:
        """Returns the number of elements that a mask or the first input has to choose from."""
        source = next((x for x in inputs if x.dtype == torch.bool), inputs[0]) if inputs else None
        size = product(source.shape).xreplace(self._bounds) if source else ONE
        return size.xreplace(dict.fromkeys(size.free_symbols & self._graph.numbers.keys(), ONE))


def as_condition(graph: Graph, tested: Value | sympy.Basic) -> Value:
    """Returns a boolean scalar for a tensor of one element, or for a relation between numbers."""
    if isinstance(tested, Value):
        return graph.reshape(graph.cast(tested, torch.bool), ())
    if isinstance(tested, sympy.Not):
        return _negated(graph, as_condition(graph, tested.args[0]))
    if isinstance(tested, sympy.And | sympy.Or):
        op = f"aten.logical_{type(tested).__name__.lower()}.default"
        parts = [as_condition(graph, each) for each in tested.args]
        return reduce(lambda a, b: graph.add(op, _FLAG, self=a, other=b), parts)
    if not isinstance(tested, sympy.core.relational.Relational):
        return graph.full(_FLAG, bool(tested))
    options = {"dtype": torch.float64, "layout": None, "device": DEVICE}
    left = graph.add("aten.scalar_tensor.default", (torch.float64, ()), s=tested.lhs, **options)
    return graph.add(f"aten.{_TESTS[tested.rel_op]}.Scalar", _FLAG, self=left, other=tested.rhs)


def checked(graph: Graph, condition: Value, side: bool, message: str) -> Value:
    """Returns the result of a node that stops the job unless `condition` has the value `side`."""
    passes = _for_each_element(graph, condition, side)
    if passes is None or any(size.free_symbols & graph.numbers.keys() for size in passes.shape):
        passes = condition if side else _negated(graph, condition)
    return graph.add("gradmesh.check", passes.type, passes=passes, message=message)


def _for_each_element(graph: Graph, condition: Value, side: bool) -> Value | None:
    """Restates a test of `any`, `all`, `max` or `min` as one that each rank makes on its rows."""
    node = condition.node
    if node is None or not node.inputs:
        return None
    x = node.inputs[0]
    if node.name in ("logical_not", "bitwise_not"):
        return _for_each_element(graph, x, not side)
    if node.op == f"aten.{'all' if side else 'any'}.default":
        flags = graph.cast(x, torch.bool)
        return flags if side else _negated(graph, flags)
    if node.op in [f"aten.{name}.Scalar" for name in ("lt", "le", "gt", "ge")] and x.node:
        bounds_above = node.name.startswith("l") == side
        if x.node.op == f"aten.{'max' if bounds_above else 'min'}.default":
            (elements,) = x.node.inputs
            flags = graph.add(
                node.op, (torch.bool, elements.shape), **node.arguments | {"self": elements}
            )
            return flags if side else _negated(graph, flags)
    return None


def _negated(graph: Graph, flags: Value) -> Value:
    return graph.add("aten.logical_not.default", flags.type, self=flags)
