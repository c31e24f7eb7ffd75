"""Puts a module in the state in which it is traced, and back again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    frozen = [part for part in modes if module.training and _is_frozen(part)]
    try:
        module.train(training)
        for part in frozen:
            part.eval()
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _is_frozen(part: nn.Module) -> bool:
    """Evaluation mode alone may mean no more than that a model has just been loaded."""
    if any(each.training for each in part.modules()):
        return False
    trained = [parameter.requires_grad for parameter in part.parameters()]
    return isinstance(part, nn.modules.batchnorm._NormBase) or (bool(trained) and not any(trained))


@contextmanager
def with_stand_ins(module: nn.Module) -> Iterator[None]:
    """Gives the module float32 tensors on the CPU, of which its variables take no memory."""
    stand_ins: dict[int, torch.Tensor] = {}
    holders = [(vars(part), part._parameters, part._buffers) for part in module.modules()]
    # This also undoes what `forward` assigns, which would be tensors that hold no elements.
    originals: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (holder, dict(holder)) for each in holders for holder in each
    ]
    try:
        for attributes, parameters, buffers in holders:
            for name, item in attributes.items():
                if isinstance(item, torch.Tensor) and not item.is_meta:
                    attributes[name] = item.to("cpu", traced_type(item))
            for holder in list[dict[str, Any]]((parameters, buffers)):
                for name, tensor in holder.items():
                    if tensor is not None:
                        holder[name] = stand_ins.setdefault(id(tensor), _stand_in(tensor))
        yield
    finally:
        for holder, original in originals:
            holder.clear()
            holder.update(original)


def traced_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    # Memory that is never written costs nothing, but the system refuses to promise very much.
    shape = tensor.shape if tensor.numel() < 2**28 else torch.Size()
    empty = torch.empty(shape, dtype=traced_type(tensor), device="cpu").expand(tensor.shape)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
