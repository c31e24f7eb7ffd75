"""Walks a traced graph and writes the Program."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from gradmesh.errors import ExportError
from gradmesh.torch_export.operators import translate
from gradmesh.torch_export.values import Ref, ValueDescriber, argument, data_type
from gradmesh.v1 import program_pb2 as pb

_PROGRAM_VERSION = 1


def convert(exported: ExportedProgram) -> tuple[pb.Program, dict[str, torch.Tensor]]:
    return _Converter(exported).convert()


class _Converter:
    def __init__(self, exported: ExportedProgram) -> None:
        self._exported = exported
        self._program = pb.Program(version=_PROGRAM_VERSION)
        self._weights: dict[str, torch.Tensor] = {}
        self._refused: set[str] = set()
        self._modules = {entry.fqn for entry in exported.module_call_graph}

        self._placeholders = exported.graph.find_nodes(op="placeholder", sort=True)
        user_inputs = exported.graph_signature.user_inputs
        _, self._features = exported.call_spec.in_spec.unflatten(
            [node for node in self._placeholders if node.name in user_inputs]
        )
        self._describer = ValueDescriber(node.meta["val"] for node in self._features.values())

    def convert(self) -> tuple[pb.Program, dict[str, torch.Tensor]]:
        sources = self._add_variables() | self._add_features()
        results = self._inline(
            self._exported.graph_module, [sources[node.name] for node in self._placeholders]
        )
        if self._refused:
            raise ExportError(
                "these operators are not allowed: " + ", ".join(sorted(self._refused))
            )
        for name, result in _named_outputs(self._exported.call_spec.out_spec.unflatten(results)):
            self._program.graph.outputs[name] = result.id
        return self._program, self._weights

    def _add_value(self, value: pb.Value) -> Ref:
        self._program.graph.values.append(value)
        return Ref(len(self._program.graph.values) - 1)

    def _add_features(self) -> dict[str, Ref]:
        refs = {}
        for name, node in self._features.items():
            value = self._describer.describe(node.meta["val"])
            value.feature = name
            refs[node.name] = self._add_value(value)
        return refs

    def _add_variables(self) -> dict[str, Ref]:
        state = self._exported.state_dict | self._exported.constants
        by_identity: dict[int, Ref] = {}
        refs = {}
        for spec in self._exported.graph_signature.input_specs:
            if spec.target is not None:
                tensor = state[spec.target]
                if id(tensor) not in by_identity:
                    by_identity[id(tensor)] = self._add_variable(spec.target, tensor)
                refs[spec.arg.name] = by_identity[id(tensor)]
        return refs

    def _add_variable(self, name: str, tensor: torch.Tensor) -> Ref:
        if tensor.requires_grad and tensor.dtype != torch.float32:
            raise ExportError(
                f"{name!r} is {tensor.dtype}, but what is trained must be torch.float32; "
                "call float() on the module, or freeze the parameter"
            )
        self._program.variables.add(
            name=name,
            type=data_type(tensor.dtype),
            shape=tensor.shape,
            trainable=tensor.requires_grad,
        )
        self._weights[name] = tensor.detach().to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
        value = self._describer.describe(tensor)
        value.variable = name
        return self._add_value(value)

    def _inline(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        """Adds the nodes of a graph, and returns what stands for its outputs."""
        results: dict[Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder", sort=True), inputs, strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "get_attr":
                results[node] = module.get_submodule(node.target)
            elif node.op == "call_function":
                results[node] = self._call(node, results)
        return map_arg(module.graph.output_node().args[0], results.__getitem__)

    def _call(self, node: Node, results: Mapping[Node, Any]) -> Any:
        def resolve(arguments: Any) -> Any:
            return map_arg(arguments, results.__getitem__)

        if node.target is operator.getitem:
            items, index = resolve(node.args)
            return None if items is None else items[index]
        scope = self._scope(node)
        if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            enabled, body, *inputs = resolve(node.args)
            outputs = self._inline(body, inputs)
            return outputs if enabled else [self._detached(each, scope) for each in outputs]
        try:
            translation = translate(node)
            if isinstance(translation, Node):
                return results[translation]
            op, arguments = translation
            traced = node.meta["val"]
            is_list = isinstance(traced, list | tuple)
            values = [self._describer.describe(each) for each in (traced if is_list else [traced])]
            refs = self._add_node(op, resolve(arguments), values, scope)
        except ExportError as refusal:
            # Carry on with no result, so that one message can name every refusal.
            self._refused.add(f"{refusal} (in {repr(scope) if scope else 'the top module'})")
            return None
        return refs if is_list else refs[0]

    def _add_node(
        self, op: str, arguments: Sequence[object], values: Sequence[pb.Value], scope: str
    ) -> list[Ref]:
        refs = [self._add_value(value) for value in values]
        self._program.graph.nodes.add(
            op=op, arguments=map(argument, arguments), results=[ref.id for ref in refs], scope=scope
        )
        return refs

    def _detached(self, result: Any, scope: str) -> Any:
        if not isinstance(result, Ref):
            return result
        value = pb.Value()
        value.CopyFrom(self._program.graph.values[result.id])
        if value.form == pb.Value.SCALAR:
            return result
        value.ClearField("source")
        return self._add_node("aten.detach.default", [result], [value], scope)[0]

    def _scope(self, node: Node) -> str:
        # Nodes that tracing itself adds have a made-up path.
        paths: list[str] = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return next((path for path in reversed(paths) if path in self._modules), "")


def _named_outputs(returned: object, path: str = "") -> Iterator[tuple[str, Ref]]:
    """Names what is nested by its path, such as "hidden_states.0", and skips constants."""
    match returned:
        case Ref():
            yield path or "output", returned
        case Mapping():
            for key, item in returned.items():
                yield from _named_outputs(item, f"{path}.{key}" if path else str(key))
        case list() | tuple():
            yield from _named_outputs(dict(enumerate(returned)), path or "output")
