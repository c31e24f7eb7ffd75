"""Runs an exported Program in Python, so that the exporter can compare it with the module.

Each of our operators that the exporter emits has a reference implementation here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradmesh.torch_export.comparison import layer_references
from gradmesh.torch_export.comparison.arithmetic import compute
from gradmesh.torch_export.comparison.fixed_draws import fixed_numbers
from gradmesh.torch_export.conversion.graph import leaves
from gradmesh.torch_export.conversion.program import TYPES
from gradmesh.torch_export.registry import argument_names, definition_of, values_in
from gradmesh.torch_export.tracing import packed_lengths
from gradmesh.torch_export.tracing.experts import grouped_linear
from gradmesh.v1 import program_pb2 as pb
from gradmesh.v1.operators_pb2 import Trait

_TORCH_TYPES = {stored: dtype for dtype, stored in TYPES.items()}
# Bounds the time and the memory of one run.
_MOST_ELEMENTS = 1 << 28


class TooLargeError(Exception):
    """The activations for these inputs are more than an export should compute."""


@dataclass(frozen=True)
class Results:
    outputs: dict[str, Tensor]
    # A training step gives these buffers new values.
    updates: dict[str, Tensor]


def evaluate(
    program: pb.Program,
    variables: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    training: bool,
) -> Results:
    """Changes none of its arguments. A dropout multiplies by `1 - rate` instead of drawing a mask.

    `variables` need not have the constants. All tensors must be on the device of the inputs.
    """
    with torch.no_grad():
        return _Evaluation(program, variables, inputs, training).run()


class _Evaluation:
    def __init__(
        self,
        program: pb.Program,
        variables: Mapping[str, Tensor],
        inputs: Mapping[str, Tensor],
        training: bool,
    ) -> None:
        self._graph = program.graph
        self._training = training
        self._device = next(iter(inputs.values())).device
        self._rows = len(next(iter(inputs.values())))
        self._updates: dict[str, Tensor] = {}
        constants = {v.name: _constant(v).to(self._device) for v in program.variables if v.contents}
        sources = {**variables, **constants}
        self._values: dict[int, Any] = {}
        for number, value in enumerate(self._graph.values):
            if value.HasField("feature"):
                self._values[number] = inputs[value.feature].to(_TORCH_TYPES[value.type])
            elif value.HasField("variable"):
                self._values[number] = sources[value.variable]

    def run(self) -> Results:
        graph = self._graph
        updates = graph.updates if self._training else []
        elements = 0
        wanted = {*graph.outputs.values(), *graph.checks, *(u.result for u in updates)}
        for node in self._needed_for(wanted):
            if self._is_skipped(node):
                self._values.update(dict.fromkeys(node.results))
                continue
            results = list(leaves([self._call(node)]))
            self._values.update(zip(node.results, results, strict=True))
            elements += sum(x.numel() for x in results if _takes_memory(x))
            if elements > _MOST_ELEMENTS:
                raise TooLargeError
        self._updates |= {
            graph.values[u.variable].variable: self._values[u.result] for u in updates
        }
        outputs = {name: self._values[graph.outputs[name]] for name in sorted(graph.outputs)}
        return Results(outputs, self._updates)

    def _needed_for(self, values: set[int]) -> list[pb.Node]:
        needed = []
        for node in reversed(self._graph.nodes):
            if not values.isdisjoint(node.results):
                needed.append(node)
                values.update(self._inputs(node))
        return needed[::-1]

    def _is_skipped(self, node: pb.Node) -> bool:
        """Returns whether the node lies on a side of a branch that is not taken."""
        inputs = self._inputs(node)[: 1 if node.op == "gradmesh.choose" else None]
        return any(self._values[value] is None for value in inputs)

    def _inputs(self, node: pb.Node) -> list[int]:
        return values_in(self._arguments(node))

    def _arguments(self, node: pb.Node) -> list[pb.Argument]:
        if Trait.SELECTS_BY_MODE in definition_of(node.op).traits:
            return [_by_name(node)["training" if self._training else "evaluation"]]
        return list(node.arguments)

    def _read(self, argument: pb.Argument) -> Any:
        match kind := argument.WhichOneof("kind"):
            case None:
                return None
            case "value":
                return self._values[argument.value]
            case "type":
                return _TORCH_TYPES[argument.type]
            case "complex_number":
                return complex(argument.complex_number.real, argument.complex_number.imaginary)
            case "device":
                return self._device
            case "list":
                return list(map(self._read, argument.list.items))
        return getattr(argument, kind)

    def _call(self, node: pb.Node) -> Any:
        namespace, name, *overload = node.op.split(".")
        arguments = list(map(self._read, self._arguments(node)))
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, name), overload[0])
            names = [parameter.name for parameter in op._schema.arguments]
            positional = sum(not parameter.kwarg_only for parameter in op._schema.arguments)
            by_name = dict(zip(names[positional:], arguments[positional:], strict=False))
            return op(*arguments[:positional], **by_name)
        if name == "batch_norm":
            return self._batch_norm(node, *arguments)
        if name == "dropout":
            return arguments[0] * self._kept(arguments[1])
        if name == "random":
            return fixed_numbers(arguments[0], arguments[1], self._rows, self._device)
        if name == "attention":
            query, key, value, mask, rate, causal, scale = arguments
            attend = functional.scaled_dot_product_attention
            return attend(query, key, value, mask, 0, causal, scale=scale) * self._kept(rate)
        return _OURS[name](*arguments)

    def _kept(self, rate: float) -> float:
        return 1 - rate if self._training else 1

    def _batch_norm(self, node: pb.Node, x: Tensor, *others: Any) -> Tensor:
        gamma, beta, mean, variance, mask, axis, momentum, epsilon, frozen, unbiased = others
        learns = self._training and not frozen
        if learns:
            names = [
                self._graph.values[_by_name(node)[name].value].variable
                for name in ("moving_mean", "moving_variance")
            ]
            mean, variance = (
                self._updates.setdefault(name, old.clone())
                for name, old in zip(names, (mean, variance), strict=True)
            )
        return layer_references.batch_norm(
            x, gamma, beta, mean, variance, mask, axis, momentum, epsilon, not learns, unbiased
        )


def _by_name(node: pb.Node) -> dict[str, pb.Argument]:
    return dict(zip(argument_names(node.op), node.arguments, strict=True))


def _constant(variable: pb.Variable) -> Tensor:
    flat = torch.frombuffer(bytearray(variable.contents), dtype=_TORCH_TYPES[variable.type])
    return flat.view(tuple(variable.shape))


def _takes_memory(result: object) -> bool:
    return isinstance(result, Tensor) and not result.is_meta and not result._is_view()


def _check(passes: Tensor, message: str) -> Tensor:
    if not (passes.is_meta or passes.all()):
        raise ValueError(message)
    return passes


_OURS: dict[str, Callable[..., Any]] = {
    "arithmetic": compute,
    "by_mode": lambda chosen: chosen,
    "check": _check,
    "choose": lambda condition, if_true, if_false: (
        if_true if condition.is_meta or condition else if_false
    ),
    "gate": lambda condition, side, x: x if condition.is_meta or bool(condition) == side else None,
    "check_range": packed_lengths.check_range,
    "custom_gradient": lambda results, *_: results,
    "grouped_linear": grouped_linear,
    "linear": lambda x, weight, bias, transposed: functional.linear(
        x, weight if transposed else weight.T, bias
    ),
    "lookup": lambda table, ids, frozen_row: functional.embedding(ids, table),
    "recurrent": layer_references.recurrent,
    "recurrent_with_dropout": layer_references.recurrent,
    "sparse_categorical_crossentropy": lambda x, label, from_logits: functional.cross_entropy(
        x, label, reduction="none"
    ),
}
