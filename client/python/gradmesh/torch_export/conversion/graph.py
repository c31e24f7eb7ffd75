"""Defines the exporter's own graph, which it builds and analyses before it writes a Program."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from gradmesh.torch_export.registry import definition_of
from gradmesh.torch_export.sizes import Shape, Size, as_operation
from gradmesh.v1.operators_pb2 import Operator, Trait

# Arguments are keyed by name. A size that varies is a SymPy expression here, not a Value.
type Arguments = dict[str, Any]
type TensorType = tuple[torch.dtype, Shape]

DEVICE = torch.device("cpu")


@dataclass(frozen=True)
class Rows:
    """Says where a tensor has the rows of the batch.

    They lie in `dimension`, which runs through all of them `rounds` times. A dimension of size T*B
    has T rounds, and one of size B*T has one.
    """

    dimension: int
    rounds: Size


@dataclass(eq=False)
class Value:
    dtype: torch.dtype
    shape: Shape
    node: "Node | None" = None
    feature: str = ""
    variable: str = ""
    has_gradient: bool = False
    rows: Rows | None = None
    # Each element is the position of its row, as in arange(B).
    holds_row_numbers: bool = False
    # For a feature that holds labels, the value that the module's loss ignores.
    ignored_label: int | None = None
    # The value is a number on the host, and not a tensor.
    is_number: bool = False

    @property
    def type(self) -> TensorType:
        return self.dtype, self.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Node:
    op: str
    arguments: Arguments
    scope: str
    results: list[Value] = field(default_factory=list, repr=False)
    # If set, a Program cannot hold the node for this reason. That matters if an output needs it.
    refusal: str = ""
    mixes_rows: bool = False
    # The module has turned autocast off here.
    keeps_precision: bool = False

    @property
    def name(self) -> str:
        """The operator without its namespace and overload."""
        return self.op.split(".")[1]

    @property
    def definition(self) -> Operator:
        return definition_of(self.op)

    @property
    def inputs(self) -> list[Value]:
        return [item for item in leaves(self.arguments.values()) if isinstance(item, Value)]


def leaves(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from leaves(item)
        else:
            yield item


def replaced(arguments: Arguments, inputs: Iterable[object]) -> Arguments:
    """Returns the arguments with `inputs`, in order, in the places of their Values."""
    remaining = iter(inputs)
    return _mapped(arguments, lambda item: next(remaining) if isinstance(item, Value) else item)


def outline(node: Node) -> Hashable:
    """Returns all that tells a node from another, except the values that other nodes give it."""
    inputs = (x if x.variable else (x.type, x.is_number) for x in node.inputs)
    arguments = _hashable(replaced(node.arguments, inputs))
    return node.op, node.scope, node.refusal, arguments, tuple(x.type for x in node.results)


def _mapped(arguments: Arguments, change: Callable[[Any], Any]) -> Arguments:
    def visit(item: Any) -> Any:
        return list(map(visit, item)) if isinstance(item, list | tuple) else change(item)

    return {name: visit(item) for name, item in arguments.items()}


class Graph:
    """Holds the traces of training and then those of evaluation. Equal nodes are made once."""

    def __init__(self) -> None:
        self.scope = ""
        self.keeps_precision = False
        self.is_training = True
        # These three describe the trace that is being converted. `numbers` has the value of each
        # symbol that depends on the contents of a tensor, and `passed` has the number of branches
        # that came before each node.
        self.numbers: dict[Size, Value] = {}
        self.branches = 0
        # This is the last fork that the trace has passed. No node is shared across a fork, since
        # that would hide which of two equal calls the fork has skipped.
        self.fork: Hashable = None
        self.passed: dict[Node, int] = {}
        self._serial_numbers: dict[Hashable, int] = {}
        self._nodes: dict[Hashable, Node] = {}
        self._modal_calls: Counter[Hashable] = Counter()

    def begin_trace(self, training: bool) -> None:
        self.scope, self.is_training = "", training
        self.numbers, self.branches, self.passed = {}, 0, {}
        self._modal_calls.clear()

    def add_node(
        self, op: str, arguments: Arguments, types: Sequence[TensorType], refusal: str = ""
    ) -> list[Value]:
        if self.numbers:
            arguments = _mapped(arguments, self._computed)
        place = self.fork, self.keeps_precision, refusal and (refusal, self.scope)
        key = op, _hashable(arguments), tuple(types), place
        return self._node(key, Node(op, arguments, self.scope, refusal=refusal), types).results

    def add(self, op: str, result: TensorType, /, **arguments: Any) -> Value:
        return self.add_node(op, arguments, [result])[0]

    def refuse(self, refusal: str, result: TensorType, *inputs: Value) -> Value:
        return self.add_node("gradmesh.refused", {"inputs": inputs}, [result], refusal)[0]

    def add_modal(
        self, op: str, result: TensorType, arguments: Arguments, setting: str, acts: bool
    ) -> Value | None:
        """Adds a node that acts in training only, as far as its argument `setting` says.

        No two calls in a trace share one, since each drops other elements. A call in evaluation
        takes that of training. Returns None if there is no need for such a node.
        """
        call = op, _hashable(arguments | {setting: None})
        self._modal_calls[call] += 1
        key = call, self._modal_calls[call]
        if key in self._nodes or (acts and self.is_training):
            return self._node(key, Node(op, arguments, self.scope), [result]).results[0]
        return None

    def number(self, op: str, arguments: Arguments, dtype: torch.dtype = torch.int64) -> Value:
        """Adds a node that gives a number on the host."""
        (result,) = self.add_node(op, arguments, [(dtype, ())])
        result.is_number = True
        return result

    def number_of(self, key: Hashable) -> int:
        """Numbers the keys from 1, in the order in which they are first seen in any trace."""
        return self._serial_numbers.setdefault(key, len(self._serial_numbers) + 1)

    def choose(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        sides = {"if_true": if_true, "if_false": if_false}
        result = self.add("gradmesh.choose", if_true.type, condition=condition, **sides)
        result.is_number = if_true.is_number
        return result

    def with_inputs(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """Returns the results of a copy of `node` that reads other values."""
        if inputs == node.inputs:
            return node.results
        copy = replace(node, arguments=replaced(node.arguments, inputs))
        copy = self._node((node, *inputs), copy, [result.type for result in node.results])
        copy.keeps_precision = node.keeps_precision
        for new, old in zip(copy.results, node.results, strict=True):
            new.is_number = old.is_number
        return copy.results

    def next_place(self, call: Hashable) -> str:
        """Names a call by its module and its number there, which are the same in every trace.

        With this as its argument `place`, a node is never merged with that of another call.
        """
        self._modal_calls[call, self.scope] += 1
        return f"{self.scope}#{self._modal_calls[call, self.scope]}"

    def reshape(self, x: Value, shape: Shape) -> Value:
        if shape == x.shape:
            return x
        return self.add("aten.reshape.default", (x.dtype, shape), self=x, shape=shape)

    def expand(self, x: Value, shape: Shape) -> Value:
        if shape == x.shape:
            return x
        return self.add("aten.expand.default", (x.dtype, shape), self=x, size=shape)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if dtype == x.dtype:
            return x
        return self.add("aten._to_copy.default", (dtype, x.shape), self=x, dtype=dtype)

    def detach(self, x: Value) -> Value:
        return self.add("aten.detach.default", x.type, self=x) if x.has_gradient else x

    def full(self, result: TensorType, fill_value: object) -> Value:
        dtype, shape = result
        options = {"dtype": dtype, "layout": None, "device": DEVICE}
        return self.add("aten.full.default", result, size=shape, fill_value=fill_value, **options)

    def needed_for(self, results: Iterable[Value]) -> list[Node]:
        """Returns the nodes that `results` depend on, in an order in which they can run."""
        needed = {value.node for value in results}
        for node in reversed(self._nodes.values()):
            if node in needed:
                needed.update(value.node for value in node.inputs)
        return [node for node in self._nodes.values() if node in needed]

    def _node(self, key: Hashable, node: Node, types: Sequence[TensorType]) -> Node:
        if key not in self._nodes:
            stops = Trait.STOPS_GRADIENT in node.definition.traits
            flows = not stops and any(value.has_gradient for value in node.inputs)
            node.results = [
                Value(
                    dtype,
                    shape,
                    node,
                    has_gradient=flows and (dtype.is_floating_point or dtype.is_complex),
                )
                for dtype, shape in types
            ]
            node.keeps_precision = self.keeps_precision
            self._nodes[key] = node
        self.passed.setdefault(self._nodes[key], self.branches)
        return self._nodes[key]

    def _computed(self, item: Any) -> Any:
        """Replaces a size that depends on the contents of a tensor by the value that holds it."""
        if not isinstance(item, sympy.Expr) or item.free_symbols.isdisjoint(self.numbers):
            return item
        if item in self.numbers:
            return self.numbers[item]
        arguments = dict(zip(("name", "a", "b"), as_operation(item), strict=True))
        dtype = torch.int64 if item.is_integer else torch.float64
        return self.number("gradmesh.arithmetic", arguments, dtype)


def _hashable(item: object) -> Hashable:
    if isinstance(item, dict):
        return _hashable(list(item.values()))
    if isinstance(item, list | tuple):
        return tuple(map(_hashable, item))
    # 1, 1.0 and True are equal in Python, but not as arguments.
    return item if isinstance(item, Value) else repr(item)
