"""Converts the FX graph of torch.export into our Graph, in which no operator writes in place."""

import operator
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_aggregate, map_arg

from gradmesh.torch_export.conversion import backward_graph, draws, layers, operators
from gradmesh.torch_export.conversion.aliases import Tensor, View
from gradmesh.torch_export.conversion.contents import ContentSizes, as_condition
from gradmesh.torch_export.conversion.graph import (
    DEVICE,
    Arguments,
    Graph,
    TensorType,
    Value,
    leaves,
)
from gradmesh.torch_export.conversion.operators import ALLOWED, Call
from gradmesh.torch_export.sizes import SizeNames
from gradmesh.torch_export.tracing.branch_points import MARKER, Branch
from gradmesh.torch_export.tracing.trace import Trace

_TRANSLATIONS = operators.TRANSLATIONS | layers.TRANSLATIONS
# These also take operators that write in place, or that are not ATen's.
_FIRST_TRANSLATIONS = draws.TRANSLATIONS | backward_graph.TRANSLATIONS
# Where and how a tensor is stored is the rank's decision.
_STORAGE_OPTIONS = {"layout", "memory_format", "pin_memory"}
_READING_ELEMENTS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Converted:
    outputs: dict[str, Value]
    # This has the last value of each source that the module writes to.
    written: dict[Value, Value]
    conditions: dict[Branch, Value]


def convert(
    graph: Graph, trace: Trace, sizes: SizeNames, sources: Sequence[Value], forks: Container[Branch]
) -> Converted:
    """Adds a trace to the graph, whose `begin_trace` must have been called."""
    placeholders = trace.exported.graph.find_nodes(op="placeholder", sort=True)
    # A feature or a variable may be stored in another type than the module computes in.
    first = {
        source: graph.cast(source, placeholder.meta["val"].dtype)
        for source, placeholder in zip(sources, placeholders, strict=True)
    }
    # Tied parameters are one tensor.
    tensors = {source: Tensor(value) for source, value in first.items()}
    converter = _Converter(graph, trace, sizes, forks)
    results = converter.inline(trace.exported.graph_module, [tensors[each] for each in sources])
    outputs = {
        name: result.read(graph) for name, result in zip(trace.outputs, results, strict=True)
    }
    last = {source: tensor.read(graph) for source, tensor in tensors.items()}
    written = {
        source: graph.cast(value, source.dtype)
        for source, value in last.items()
        if value is not first[source]
    }
    graph.fork = None
    return Converted(outputs, written, converter.conditions)


class _Converter:
    def __init__(
        self, graph: Graph, trace: Trace, sizes: SizeNames, forks: Container[Branch]
    ) -> None:
        self.conditions: dict[Branch, Value] = {}
        self._graph = graph
        self._contents = ContentSizes(graph, sizes)
        self._trace = trace
        self._forks = forks
        self._sizes = sizes
        self._records_gradients = True

    def inline(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """Adds the nodes of a graph, and returns what stands for its outputs."""
        results: dict[fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder", sort=True), inputs, strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "get_attr":
                results[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                self._graph.scope = self._trace.scope(node)
                results[node] = self._visit(node, results)
        return map_arg(module.graph.output_node().args[0], results.__getitem__)

    def _visit(self, node: fx.Node, results: Mapping[fx.Node, Any]) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), results.__getitem__)  # type: Any, Any
        traced, target = node.meta.get("val"), node.target
        if target is operator.getitem:
            return args[0][args[1]]
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            before, self._records_gradients = self._records_gradients, args[0]
            outputs = self.inline(args[1], args[2:])
            self._records_gradients = before
            return outputs
        if target is torch.ops.higher_order.wrap_with_autocast and not args[2]:
            before, self._graph.keeps_precision = self._graph.keeps_precision, True
            outputs = self.inline(args[4], args[5:])
            self._graph.keeps_precision = before
            return outputs
        if target is MARKER:
            return self._branch(node, args[0])
        if target in _READING_ELEMENTS and isinstance(traced, _SYMBOLIC):
            self._contents.read(traced, args[0].read(self._graph))
        if isinstance(traced, torch.SymInt | torch.SymFloat):
            size = self._sizes.size(traced)
            return int(size) if size.is_Integer else size
        if isinstance(traced, torch.SymBool):
            return traced.node.hint
        if not any(isinstance(item, torch.Tensor) for item in leaves([traced])):
            # The node gives a constant, or is one of the checks that tracing adds.
            return traced
        if isinstance(target, OpOverload):
            return self._call(node, target, _by_name(target, args, kwargs))
        name = "torch.autocast" if "autocast" in str(target) else getattr(target, "__name__", "")
        inputs = [item.read(self._graph) for item in leaves(args) if isinstance(item, Tensor)]
        refused = [Tensor(self._graph.refuse(name, each, *inputs)) for each in self._types(traced)]
        return refused if isinstance(traced, list | tuple) else refused[0]

    def _branch(self, marker: fx.Node, tensor: Tensor) -> None:
        _, fact, number = marker.args  # type: Any, Any, Any
        is_relation = isinstance(fact, fx.Node)
        tested = self._sizes.size(fact.meta["val"].node.expr) if is_relation else self._read(tensor)
        branch = list(self._trace.sides)[number]
        self.conditions[branch] = as_condition(self._graph, tested)
        self._graph.branches = number + 1
        if branch in self._forks:
            self._graph.fork = branch

    def _call(self, node: fx.Node, op: OpOverload, given: Arguments) -> Any:
        traced, first = node.meta["val"], next(iter(given.values()), None)
        arguments = {name: map_aggregate(item, self._read) for name, item in given.items()}
        self._contents.name_sizes(traced, arguments)
        types = self._types(traced)
        pure = _pure_form(op)
        if isinstance(first, Tensor) and _writes_elements(op):
            first.write(self._graph, self._overwritten(pure, arguments, types[0]))
            return first
        values = self._translate(pure, arguments, types)
        self._contents.note_sources(values)
        if not self._records_gradients:
            values = [self._graph.detach(value) for value in values]
        is_view = isinstance(first, Tensor) and _is_view(node, op)
        tensors = [
            View(self._graph, first, value) if is_view and first else Tensor(value)
            for value in values
        ]
        return tensors if isinstance(traced, list | tuple) else tensors[0]

    def _overwritten(self, op: OpOverload, arguments: Arguments, result: TensorType) -> Value:
        old, (dtype, shape) = next(iter(arguments.values())), result
        if not self._records_gradients and old.has_gradient:
            return self._graph.refuse("a write under no_grad to what has a gradient", result, old)
        if torch.Tag.pointwise in op.tags:
            operands = [each for each in arguments.values() if isinstance(each, Value)]
            wide = reduce(torch.promote_types, [x.dtype for x in operands if x.ndim], dtype)
            is_test = op.overloadpacket.__name__ in ("eq", "ne", "lt", "le", "gt", "ge")
            result = torch.bool if is_test else wide, shape
        names = [parameter.name for parameter in op._schema.arguments]
        (new,) = self._translate(op, dict(zip(names, arguments.values(), strict=True)), [result])
        new = self._graph.cast(new, dtype)
        return new if self._records_gradients else self._graph.detach(new)

    def _translate(
        self, op: OpOverload, arguments: Arguments, types: list[TensorType]
    ) -> list[Value]:
        name = op.overloadpacket.__name__
        if first := _FIRST_TRANSLATIONS.get(str(op.overloadpacket)):
            return list(leaves([first(Call(self._graph, str(op), arguments, types))]))
        if op.namespace == "gradmesh":
            return self._graph.add_node(f"gradmesh.{name}", arguments, types)
        is_pure = op.namespace == "aten" and not op._schema.is_mutable
        call = Call(self._graph, str(op), arguments, types)
        if is_pure and name in _TRANSLATIONS and (value := _TRANSLATIONS[name](call)):
            return value if isinstance(value, list) else [value]
        refusal = "" if is_pure and f"aten.{name}" in ALLOWED else str(op)
        return self._graph.add_node(str(op), arguments, types, refusal)

    def _read(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.read(self._graph)
        return DEVICE if isinstance(item, torch.device) else item

    def _types(self, traced: object) -> list[TensorType]:
        tensors = [item for item in leaves([traced]) if isinstance(item, torch.Tensor)]
        return [(tensor.dtype, self._sizes.shape(tensor)) for tensor in tensors]


def _by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(kwargs)
    given = {name: item for name, item in given.items() if name not in _STORAGE_OPTIONS}
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def _writes_elements(op: OpOverload) -> bool:
    alias = op._schema.arguments[0].alias_info
    return alias is not None and alias.is_write and torch.Tag.inplace_view not in op.tags


def _pure_form(op: OpOverload) -> OpOverload:
    """Returns the functional form of an in-place operator, or else `op` itself."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_") or not op._schema.is_mutable:
        return op
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name[:-1]
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return next((each for each in overloads if _signature(each) == _signature(op)), op)


def _signature(op: OpOverload) -> list[str]:
    return [str(parameter.type) for parameter in op._schema.arguments]


def _is_view(node: fx.Node, op: OpOverload) -> bool:
    """Asks the traced tensors, since reshape returns a view or a copy as the strides allow."""
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node) or op._schema.arguments[0].alias_info is None:
        return False
    result = next(leaves([node.meta["val"]]))
    return bool(torch._C._is_alias_of(source.meta["val"], result))  # type: ignore[attr-defined]
