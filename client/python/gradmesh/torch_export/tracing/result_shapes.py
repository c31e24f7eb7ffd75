"""Traces the listed operators whose results PyTorch cannot infer from symbolic sizes.

Each function here returns a tensor like its operator's result. Only the shape and the type count.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_map


def trace_whole(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Adds one call of `op` to the trace without running PyTorch's shape inference."""
    mode: Any = proxy_tensor.get_proxy_mode()
    tracer = mode.tracer
    with proxy_tensor.disable_proxy_modes_tracing():
        result = RESULTS[op.overloadpacket.__name__](*args, **kwargs)
    call = tracer.create_proxy("call_function", op, *tree_map(tracer.unwrap_proxy, (args, kwargs)))
    return proxy_tensor.track_tensor_tree(result, call, constant=None, tracer=tracer)


def _from(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The result depends on `x`, so that it requires a gradient if `x` does."""
    return x.new_zeros(shape) + x.sum()


def _ctc_loss(log_probs: Tensor, *_: object) -> Tensor:
    """`own_decompositions` has removed the reduction."""
    return _from(log_probs, log_probs.shape[1:-1])


def _affine_grid(theta: Tensor, size: Sequence[int], *_: object) -> Tensor:
    return _from(theta, [size[0], *size[2:], len(size) - 2])


def _cdist(x1: Tensor, x2: Tensor, *_: object) -> Tensor:
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).sum(-1)


def _pdist(x: Tensor, *_: object) -> Tensor:
    return _from(x, [x.shape[0] * (x.shape[0] - 1) // 2])


def _quantile(
    x: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, **_: object
) -> Tensor:
    levels = q.shape if isinstance(q, Tensor) else ()
    return _from(x, (*levels, *x.sum(dim, keepdim).shape))


def _same(x: Tensor, *_: object, **__: object) -> Tensor:
    return x.clone()


RESULTS: dict[str, Callable[..., Any]] = {
    "affine_grid_generator": _affine_grid,
    "cdist": _cdist,
    "ctc_loss": _ctc_loss,
    "fake_quantize_per_channel_affine": _same,
    "fake_quantize_per_tensor_affine": _same,
    "multilabel_margin_loss": lambda x, *_: x.sum(-1),
    "nanquantile": _quantile,
    "pdist": _pdist,
    "quantile": _quantile,
}
