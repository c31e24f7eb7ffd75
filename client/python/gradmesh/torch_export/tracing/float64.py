"""The exporter's rules for floating-point types: where float64 is kept, and where it is cast.

A Program keeps a module's float64 arithmetic, although its weights and some of its operators are
float32.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradmesh.torch_export.conversion.graph import Graph, Value

# These functions do not promote float32 to float64, but fail when they get both.
_OF_ONE_TYPE = frozenset(
    """__matmul__ __rmatmul__ addmm baddbmm batch_norm bilinear binary_cross_entropy bmm cdist
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d dot einsum grid_sample
    group_norm gru gru_cell instance_norm layer_norm linear lstm lstm_cell matmul mm
    multi_head_attention_forward mv prelu rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
    scaled_dot_product_attention tensordot""".split()  # noqa: SIM905
)


def traced_type(tensor: torch.Tensor) -> torch.dtype:
    """Maps 16-bit floats to float32, since the job's `precision` decides where those are used."""
    is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.float32 if is_narrow else tensor.dtype


def variable_type(tensor: torch.Tensor) -> torch.dtype:
    """Returns the type in which a tensor is stored: float32 for weights.

    Other float64 tensors, such as a running mean or a time offset, keep their type.
    """
    is_weight = isinstance(tensor, nn.Parameter) and (tensor.requires_grad or tensor.ndim > 1)
    return torch.float32 if is_weight and tensor.is_floating_point() else traced_type(tensor)


def narrowed(graph: Graph, x: Value) -> Value:
    """Casts a float64 value to float32. If the value was cast up from float32, undoes that."""
    if x.dtype != torch.float64:
        return x
    if x.node and x.node.name == "_to_copy" and x.node.inputs[0].dtype == torch.float32:
        return x.node.inputs[0]
    return graph.cast(x, torch.float32)


class MatchedFloats(TorchFunctionMode):
    """Casts float64 arguments to float32 in calls that get both types and would fail.

    That happens when a float32 module gets a float64 example. The constructor adds hooks to the
    module, which the caller must remove by restoring the module.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for part in module.modules():
            if isinstance(part, nn.RNNBase):
                part.register_forward_pre_hook(_in_type_of_weights)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__name__", "") in _OF_ONE_TYPE:
            found = {x.dtype for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
            if {torch.float32, torch.float64} <= found:
                args, kwargs = tree_map_only(torch.Tensor, _narrow, (args, kwargs))
        return func(*args, **kwargs or {})


def _narrow(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype == torch.float64 else x


def _in_type_of_weights(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Casts a recurrent layer's input, whose type the layer checks before any function call."""
    dtype = next(layer.parameters()).dtype
    if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
        return args if args[0].dtype == dtype else (args[0].to(dtype), *args[1:])
    return args
