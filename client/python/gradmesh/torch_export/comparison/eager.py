"""Runs the user's module eagerly on probe weights, as the reference for `parity_check`."""

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gradmesh.torch_export.comparison.evaluator import Results
from gradmesh.torch_export.comparison.fixed_draws import FixedDraws
from gradmesh.torch_export.hugging_face import without_caches
from gradmesh.torch_export.module_setup import held_in_evaluation, replace_tensors, set_mode
from gradmesh.torch_export.python_state import left_unchanged
from gradmesh.torch_export.tracing.experts import looped_experts
from gradmesh.torch_export.tracing.float64 import MatchedFloats, traced_type
from gradmesh.torch_export.tracing.packed_lengths import UnpackingAllSteps
from gradmesh.torch_export.tracing.trace import named_tensors
from gradmesh.torch_export.variables import Variable


@contextmanager
def eager_module(
    module: nn.Module,
    variables: Sequence[Variable],
    values: Mapping[str, Tensor],
    updated: Container[str],
    device: str,
) -> Iterator["EagerModule"]:
    """Yields an EagerModule that has `values` as its weights, and restores the module on exit.

    `updated` names the variables that the Program writes to, among which may be frozen parameters.
    """
    with left_unchanged(module), without_caches(module), looped_experts(device):
        yield EagerModule(module, variables, values, updated, device)


class EagerModule:
    """Calls the module with its variables reset each time. Python state carries over."""

    def __init__(
        self,
        module: nn.Module,
        variables: Sequence[Variable],
        values: Mapping[str, Tensor],
        updated: Container[str],
        device: str,
    ) -> None:
        self._module = module
        self._device = device
        self._held = held_in_evaluation(module)
        self._floats = MatchedFloats(module)
        self._dispatch = _Dispatch()
        by_place = {_place(each.tensor): each.names[0] for each in variables}
        by_name = {name: each.names[0] for each in variables for name in each.names}
        # Maps each buffer's name to its variable's name, its tensor, and its initial value.
        self._buffers: dict[str, tuple[str, Tensor, Tensor]] = {}

        def make(name: str, tensor: Tensor) -> Tensor:
            variable = by_name.get(name) or by_place[_place(tensor)]
            value = _converted(values[variable], traced_type(tensor))
            if not isinstance(tensor, nn.Parameter) or variable in updated:
                initial, value = value, value.clone()
                self._buffers[name] = variable, value, initial
            self._dispatch.replacements[_place(tensor)] = value
            return value

        replace_tensors(module, make, device)

    def __call__(self, inputs: Mapping[str, Tensor], training: bool) -> Results:
        set_mode(self._module, training, self._held)
        for name, (_, tensor, initial) in self._buffers.items():
            path, _, attribute = name.rpartition(".")
            part, reset = self._module.get_submodule(path), tensor.detach_().copy_(initial)
            if attribute in part._parameters:
                part.get_parameter(attribute).data = reset
            else:
                part._buffers[attribute] = reset
        copies = {name: x.clone() for name, x in inputs.items()}
        self._dispatch.is_training = training
        with (
            torch.enable_grad(),
            torch.device(self._device),
            self._dispatch.draws.on_batch(len(next(iter(inputs.values())))),
            self._floats,
            self._dispatch,
            UnpackingAllSteps(),
        ):
            returned = self._module(**copies)
        outputs = {name: x.detach().clone() for name, x in named_tensors(returned)}
        buffers = {
            variable: attrgetter(name)(self._module).detach().clone()
            for name, (variable, _, _) in self._buffers.items()
        }
        return Results(outputs, buffers)

    @property
    def drops_in_evaluation(self) -> bool:
        return self._dispatch.drops_in_evaluation


class _Dispatch(TorchDispatchMode):
    """Makes dropout a fixed factor, as in `evaluator`, and swaps in the probe weights.

    Swapping at dispatch also reaches weights that the module holds in a list or a closure.
    """

    def __init__(self) -> None:
        super().__init__()
        self.replacements: dict[Hashable, Tensor] = {}
        self.draws = FixedDraws()
        self.is_training = True
        self.drops_in_evaluation = False

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, self._replaced, (args, kwargs or {}))
        if self.draws.replaces(func):
            return self.draws.run(func, args, kwargs)
        if func is torch.ops.aten.bernoulli_.float:
            # Every form of dropout draws this mask, and then divides it by the keep probability.
            kept = args[1] if len(args) > 1 else 0.5
            self.drops_in_evaluation |= not self.is_training
            return args[0].fill_(kept * kept if self.is_training else kept)
        return func(*args, **kwargs)

    def _replaced(self, x: Tensor) -> Tensor:
        return self.replacements.get(_place(x), x) if x.layout == torch.strided else x


def _place(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()


def _converted(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts the underlying storage, so that elements which overlap in it still do."""
    if value.dtype == dtype:
        return value
    storage = value.as_strided([value.untyped_storage().nbytes() // value.itemsize], [1], 0)
    return storage.to(dtype).as_strided(value.shape, value.stride(), value.storage_offset())
