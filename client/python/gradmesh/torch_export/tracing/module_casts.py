"""Lets a module cast its own parts in `forward`, as routers do to stay in float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor, nn

from gradmesh.torch_export.patching import patched


def skipping_idle_casts() -> AbstractContextManager[object]:
    """Skips a `Module.to` that changes no tensor, since a trace cannot swap parameters."""
    apply = nn.Module._apply

    def apply_if_needed(
        module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
    ) -> object:
        tensors = [*module.parameters(recurse), *module.buffers(recurse)]
        if all(convert(tensor) is tensor for tensor in tensors):
            return module
        return apply(module, convert, recurse)  # type: ignore[no-untyped-call]

    return patched(nn.Module, _apply=apply_if_needed)
