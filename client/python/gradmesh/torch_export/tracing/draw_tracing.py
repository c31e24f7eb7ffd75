"""Gets those random functions through torch.export that it cannot trace as they are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Gamma
from torch.overrides import TorchFunctionMode

from gradmesh.errors import ExportError
from gradmesh.torch_export.patching import patched

# PyTorch has no shape functions for these operators.
_SHAPES = torch.library.Library("aten", "IMPL", "Meta")  # type: ignore[no-untyped-call]
for _name in ("_standard_gamma", "_standard_gamma_grad", "_sample_dirichlet", "_dirichlet_grad"):
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_name}", "Meta"):
        _SHAPES.impl(_name, lambda x, *_: x.new_empty(x.shape))  # type: ignore[no-untyped-call]


@contextmanager
def tracing_draws() -> Iterator[None]:
    with (
        # Distributions check their parameters by default, which would cost a trace for each check.
        patched(Distribution, _validate_args=False),
        patched(Gamma, rsample=_sample_gamma),
        _DrawSubstitutes(),
    ):
        yield


def _sample_gamma(gamma: Gamma, sample_shape: Sequence[int] = ()) -> Tensor:
    """PyTorch's own method keeps the sample positive by a write that autograd does not see."""
    shape = gamma._extended_shape(torch.Size(sample_shape))
    sample = torch._standard_gamma(gamma.concentration.expand(shape)) / gamma.rate
    plain = sample.detach()
    return plain.clamp(min=torch.finfo(sample.dtype).tiny) + (sample - plain)


class _DrawSubstitutes(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is not None:
            raise ExportError("a Program draws from the job's seed; pass no `generator`")
        if func is Tensor.random_ and len(args) == 3 and args[2] is not None:
            # This overload is named `from`, which the code that FX generates cannot spell.
            x, low, high = args
            return x.random_(high - low).add_(low)
        return func(*args, **kwargs)
