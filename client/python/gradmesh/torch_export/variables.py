"""Collects a module's parameters, buffers and constant tensors as a Program's variables."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import nn

from gradmesh.errors import ExportError
from gradmesh.torch_export.conversion.graph import Value
from gradmesh.torch_export.hugging_face import computed_buffer
from gradmesh.torch_export.module_setup import has_own_memory, identity_of, place_of
from gradmesh.torch_export.tracing.float64 import variable_type
from gradmesh.torch_export.tracing.trace import Trace, own_name


@dataclass(frozen=True)
class Variable:
    """One tensor of the module. Tied tensors are a single Variable."""

    # The first name is the variable's own, and the others are aliases.
    names: list[str]
    # This shares the module's tensor, in its original type and on its original device.
    tensor: torch.Tensor
    value: Value
    # A constant is not in the module's state_dict, so its elements are stored in the Program.
    is_constant: bool


class Variables:
    """All variables of a module. Constants are added as `sources` finds them in a trace."""

    def __init__(self, module: nn.Module) -> None:
        self.all: list[Variable] = []
        self._by_identity: dict[Hashable, Variable] = {}
        self._by_name: dict[str, Variable] = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor):
                self._add(identity_of(tensor), name, tensor, is_constant=False)
        _refuse_overlaps(self.all)
        for name, tensor in module.named_parameters(remove_duplicate=False):
            if identity_of(tensor) not in self._by_identity:
                raise ExportError(f"the parameter {name!r} is not in the module's state_dict()")
            if tensor._backward_hooks:
                raise ExportError(f"gradmesh cannot export the hook on the gradient of {name!r}")
            self._by_name[name] = self._by_identity[identity_of(tensor)]
        for name, tensor in module.named_buffers(remove_duplicate=False):
            if identity_of(tensor) not in self._by_identity:
                computed = computed_buffer(module, name) if tensor.is_meta else None
                self._add(identity_of(tensor), name, tensor if computed is None else computed, True)
            self._by_name[name] = self._by_identity[identity_of(tensor)]

    def sources(self, trace: Trace, inputs: Sequence[Value]) -> list[Value]:
        """Returns the input or variable for each placeholder of the trace, in order."""
        remaining = iter(inputs)
        return [
            next(remaining) if spec.target is None else self._find(trace, spec.target).value
            for spec in trace.exported.graph_signature.input_specs
        ]

    def _find(self, trace: Trace, target: str) -> Variable:
        name = own_name(target)
        if name in self._by_name:
            return self._by_name[name]
        tensor = trace.exported.constants[target]
        for variable in self.all:
            # A module may also reach a parameter through a plain list or a closure.
            if has_own_memory(tensor) and place_of(tensor) == place_of(variable.tensor):
                return variable
        # Each trace numbers its constants from zero, so the contents are part of the identity.
        contents = None if tensor.is_meta else elements(tensor).tobytes()
        identity = name if contents is None else "", tensor.dtype, tensor.shape, contents
        taken = {variable.names[0] for variable in self.all}
        return self._by_identity.get(identity) or self._add(
            identity, f"{name}_{len(taken)}" if name in taken else name, tensor, is_constant=True
        )

    def _add(
        self, identity: Hashable, name: str, tensor: torch.Tensor, is_constant: bool
    ) -> Variable:
        if nn.parameter.is_lazy(tensor):
            raise ExportError(f"{name!r} has no shape yet; call the module once before the export")
        if identity not in self._by_identity:
            value = Value(variable_type(tensor), tuple(map(sympy.Integer, tensor.shape)))
            value.variable = name
            value.has_gradient = tensor.requires_grad and not is_constant
            self._by_identity[identity] = Variable([], tensor.detach(), value, is_constant)
            self.all.append(self._by_identity[identity])
        self._by_identity[identity].names.append(name)
        return self._by_identity[identity]


def elements(tensor: torch.Tensor) -> memoryview:
    """Returns a tensor's bytes in row-major order. A contiguous CPU tensor is not copied."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def _refuse_overlaps(variables: Sequence[Variable]) -> None:
    """Refuses distinct variables that share memory, since a Program would train them apart."""
    first_at: dict[int, Variable] = {}
    for variable in (each for each in variables if has_own_memory(each.tensor)):
        first = first_at.setdefault(variable.tensor.data_ptr(), variable)
        if first is not variable and (first.value.has_gradient or variable.value.has_gradient):
            raise ExportError(
                f"{first.names[0]!r} and {variable.names[0]!r} share memory, but differ in shape "
                "or in requires_grad; use the one parameter in both places, or clone() it"
            )
