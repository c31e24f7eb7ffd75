"""Traces Keras's own layers as the operators that gradmesh has for them.

Keras writes these layers with general operators. As such, a dense layer could not be tensor
parallel, batch statistics would need all rows on one rank, and a loop over time steps would fix the
length. A substitute that returns NotImplemented leaves the call to Keras.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import torch
from keras import layers, ops
from keras.src import backend
from keras.src.layers.regularization.spatial_dropout import BaseSpatialDropout
from keras.src.losses import loss as keras_loss
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradmesh.keras_export import draws, images, internals, recurrent
from gradmesh.keras_export.patching import Patches
from gradmesh.keras_export.sizes import pinned
from gradmesh.keras_import.internals import all_layers
from gradmesh.torch_export.tracing.custom_operators import declare

declare("linear", "Tensor", lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[1]))
declare("batch_norm", "Tensor", lambda x, *_: x.new_empty(x.shape))


def substitute_layers(patches: Patches, assigned: Collection[int]) -> None:
    """`assigned` has the ids of the variables that a training step assigns."""
    patches.while_tracing(layers.Dense, "call", _dense)
    patches.while_tracing(layers.Embedding, "call", _embedding)
    patches.while_tracing(layers.Dropout, "call", _dropout)
    patches.while_tracing(BaseSpatialDropout, "call", _spatial_dropout)
    patches.while_tracing(layers.BatchNormalization, "call", partial(_batch_norm, assigned))
    patches.while_tracing(layers.TimeDistributed, "call", _time_distributed)
    patches.while_tracing(keras_loss, "reduce_values", _mean_of_losses)
    images.substitute(patches)
    recurrent.substitute(patches)


def _dense(layer: Any, inputs: Tensor, training: bool | None = None) -> Any:
    if inputs.ndim < 2:
        return NotImplemented
    kernel = ops.convert_to_tensor(layer.kernel)
    inputs = pinned(inputs, -1, kernel.shape[0])
    y = torch.ops.gradmesh.linear(inputs.to(kernel.dtype), kernel, _tensor(layer.bias), False)
    return y if layer.activation is None else layer.activation(y)


def _embedding(layer: Any, inputs: Tensor) -> Tensor:
    # Keras would wrap negative ids around. The engine checks ids, and refuses those.
    return functional.embedding(inputs.long(), ops.convert_to_tensor(layer.embeddings))


def _dropout(layer: Any, inputs: Tensor, training: bool = False) -> Tensor:
    return draws.dropout(inputs, layer.rate, layer.noise_shape, training=bool(training))


def _spatial_dropout(layer: Any, inputs: Tensor, training: bool = False) -> Tensor:
    shape = layer._get_noise_shape(inputs)
    return draws.dropout(inputs, layer.rate, shape, training=bool(training))


def _batch_norm(
    assigned: Collection[int],
    layer: Any,
    inputs: Tensor,
    training: bool | None = None,
    mask: Tensor | None = None,
) -> Any:
    axis = layer.axis % inputs.ndim
    if layer.renorm or axis == 0 or (mask is not None and axis != inputs.ndim - 1):
        return NotImplemented
    # The engine uses the moving statistics in every evaluation. So there the call repeats the one
    # of training, and the two modes share one graph.
    is_evaluation = not backend.get_stateless_scope().is_training
    if is_evaluation and training and layer.trainable:
        return NotImplemented
    learns = id(layer.moving_mean) in assigned if is_evaluation else training and layer.trainable
    return torch.ops.gradmesh.batch_norm(
        pinned(inputs, axis, layer.moving_mean.shape[0]).float(),
        _tensor(layer.gamma) if layer.scale else None,
        _tensor(layer.beta) if layer.center else None,
        _tensor(layer.moving_mean),
        _tensor(layer.moving_variance),
        mask.bool() if learns and mask is not None else None,
        axis,
        layer.momentum,
        layer.epsilon,
        not learns,
        False,
    )


def _time_distributed(
    wrapper: Any, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
) -> Any:
    """Applies the layer once, to all time steps as rows, if that computes what a loop does."""
    layer, losses = wrapper.layer, backend.get_stateless_scope().losses
    if any(isinstance(part, layers.BatchNormalization) for part in all_layers(layer)):
        return NotImplemented
    options: dict[str, Any] = {"training": training} if internals.takes(layer, "training") else {}
    if mask is not None and internals.takes(layer, "mask"):
        options["mask"] = mask.flatten(0, 1)
    count = len(losses)
    outputs = layer.call(inputs.flatten(0, 1), **options)
    if len(losses) > count:
        # Keras adds such a loss once for each time step.
        del losses[count:]
        return NotImplemented
    return outputs.reshape(*inputs.shape[:2], *outputs.shape[1:])


def _mean_of_losses(
    values: Tensor, sample_weight: Tensor | None = None, reduction: str = "sum_over_batch_size"
) -> Any:
    """Writes Keras's sum over a count as a mean, which the exporter leaves to the job."""
    return values.mean() if reduction in ("sum_over_batch_size", "mean") else NotImplemented


def _tensor(variable: keras.Variable | None) -> Tensor | None:
    return None if variable is None else ops.convert_to_tensor(variable)


class PlainCalls(TorchFunctionMode):
    """Drops Keras's many casts that change nothing, and spells its arithmetic as PyTorch's.

    The exporter finds the mean in a loss such as `0.5 * mean(x)` by the names of these operators.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.to and len(args) == 2 and not kwargs:
            x, target = args
            if target is x.dtype or (isinstance(target, str) and target == x.device.type):
                return x
        return _SPELLINGS.get(func, func)(*args, **kwargs or {})


_SPELLINGS: dict[object, Callable[..., Any]] = {
    torch.multiply: torch.mul,
    torch.divide: torch.div,
    torch.true_divide: torch.div,
    torch.subtract: torch.sub,
    torch.negative: torch.neg,
}
