"""Functionalization for `convert`: turns in-place writes to tensors and views into new values."""

from gradmesh.torch_export.conversion.graph import Graph, Value


class Tensor:
    """A mutable tensor of the trace, which refers to a new immutable Value after each write."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def read(self, graph: Graph) -> Value:
        return self._value

    def write(self, graph: Graph, value: Value) -> None:
        self._value = value


class View(Tensor):
    """A tensor that aliases `base`. `value` is the base's own value, or one view operator's result.

    A read replays the view operator if the base has changed, and a write also updates the base.
    """

    def __init__(self, graph: Graph, base: Tensor, value: Value) -> None:
        super().__init__(value)
        self._base = base
        self._base_value = base.read(graph)
        self._node = None if value is self._base_value else value.node
        self._position = self._node.results.index(value) if self._node else 0

    def read(self, graph: Graph) -> Value:
        base = self._base.read(graph)
        if base is not self._base_value:
            self._value = self._base_value = base
            if node := self._node:
                types = [result.type for result in node.results]
                arguments = node.arguments | {"self": base}
                results = graph.add_node(node.op, arguments, types, node.refusal)
                self._value = results[self._position]
        return self._value

    def write(self, graph: Graph, value: Value) -> None:
        self._base_value = self._put_back(graph, self._base.read(graph), value)
        self._base.write(graph, self._base_value)
        self._value = value

    def _put_back(self, graph: Graph, base: Value, part: Value) -> Value:
        """Returns `base` with this view's elements replaced by `part`."""
        if self._node is None or (part.node and part.node.refusal):
            return part
        op, name = self._node.op, self._node.name
        options = {key: item for key, item in self._node.arguments.items() if key != "self"}
        if name in ("reshape", "squeeze", "unsqueeze"):
            return graph.reshape(part, base.shape)
        if name in ("t", "transpose"):
            return graph.add(op, base.type, self=part, **options)
        if name == "permute":
            order = [dimension % base.ndim for dimension in options["dims"]]
            return graph.add(op, base.type, self=part, dims=[*map(order.index, range(base.ndim))])
        if name in ("diagonal", "select", "slice"):
            scatter = f"aten.{name}_scatter.default"
            return graph.add(scatter, base.type, self=base, src=part, **options)
        return graph.refuse(f"a write to the result of {op}", base.type, base, part)
