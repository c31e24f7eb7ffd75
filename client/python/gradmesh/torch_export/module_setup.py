"""Sets a module's mode and replaces its tensors, before it is traced or run eagerly.

These functions modify the module, so callers use them inside `python_state.left_unchanged`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import nn

from gradmesh.torch_export.hugging_face import is_model, loads_in_evaluation, was_built_from_config
from gradmesh.torch_export.tracing.float64 import traced_type


def held_in_evaluation(module: nn.Module) -> list[nn.Module]:
    """Returns the submodules that must stay in evaluation mode during training.

    They are the ones on which the user has called eval(). Loaders call eval() too, so it is not
    taken as the user's choice on the whole module, or on the trainable parts of a pretrained model
    inside another module.
    """
    return list(_held_inside(module, config=None, is_enclosed=False)) if module.training else []


def _held_inside(parent: nn.Module, config: object, is_enclosed: bool) -> Iterator[nn.Module]:
    """Searches `parent`. `is_enclosed` means that a library's module around it is training."""
    config = parent.config if is_model(parent) else config
    is_enclosed = is_enclosed or loads_in_evaluation(parent)
    for part in parent.children():
        if part.training:
            yield from _held_inside(part, config, is_enclosed)
        # A model that shares its parent's config was not loaded on its own.
        elif not was_built_from_config(part) and (
            (is_model(part) and part.config is not config)
            or (loads_in_evaluation(part) and not is_enclosed)
        ):
            yield from (
                each for top in filter(_is_frozen, part.modules()) for each in top.modules()
            )
        else:
            yield from (each for each in part.modules() if not each.training)


def _is_frozen(part: nn.Module) -> bool:
    if any(each.training for each in part.modules()):
        return False
    trained = [parameter.requires_grad for parameter in part.parameters()]
    return isinstance(part, nn.modules.batchnorm._NormBase) or (bool(trained) and not any(trained))


def set_mode(module: nn.Module, training: bool, held: Sequence[nn.Module]) -> None:
    module.train(training)
    for part in held:
        part.training = False


def place_of(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tensors which view the same memory in the same way."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def has_own_memory(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or nn.parameter.is_lazy(tensor)) and tensor.numel() > 0


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tied tensors, including those tied by `a.data = b.data`."""
    if isinstance(tensor, nn.Parameter) and has_own_memory(tensor):
        return place_of(tensor), tensor.requires_grad
    return id(tensor)


def replace_tensors(
    module: nn.Module, make: Callable[[str, torch.Tensor], torch.Tensor], device: str = "cpu"
) -> None:
    """Replaces each parameter and buffer by `make(name, tensor)`, once for those that are tied."""
    made: dict[Hashable, torch.Tensor] = {}
    for path, part in module.named_modules():
        for name, item in vars(part).items():
            if isinstance(item, torch.Tensor) and not item.is_meta:
                vars(part)[name] = item.to(device, traced_type(item))
        for holder in list[dict[str, torch.Tensor | None]]((part._parameters, part._buffers)):
            for name, tensor in holder.items():
                if tensor is None:
                    continue
                if (identity := identity_of(tensor)) not in made:
                    new = make(f"{path}.{name}".removeprefix("."), tensor)
                    is_parameter = isinstance(tensor, nn.Parameter)
                    made[identity] = (
                        nn.Parameter(new, tensor.requires_grad) if is_parameter else new
                    )
                holder[name] = made[identity]


def empty_placeholder(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns an uninitialized CPU tensor of the same shape, which takes no physical memory."""
    # Untouched pages cost nothing, but the kernel refuses very large allocations. A huge tensor is
    # therefore one element, expanded.
    shape = tensor.shape if tensor.numel() < 2**28 else torch.Size()
    return torch.empty(shape, dtype=traced_type(tensor), device="cpu").expand(tensor.shape)
