"""Converts the layers' dtype policies and the loss scale to a job's `train` section."""

import keras

from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import Options, plain

_MIXED = ("mixed_bfloat16", "mixed_float16")
# With mixed precision, gradmesh runs the matrix products of all these layers in 16 bits.
_MULTIPLYING = {
    *("dense", "conv1d", "conv2d", "dot"),
    *("lstm", "gru", "simple_rnn", "bidirectional", "multi_head_attention"),
}
_NO_SCALING = {"initial_scale": 1, "dynamic_growth_steps": 10**15}


def describe_precision(optimizer: keras.Optimizer, network: Network) -> Options:
    policies = [_policy(layer) for layer, _, _ in network.keras_layers]
    precision = next((policy for policy in policies if policy in _MIXED), "float32")
    for (_, kind, own), policy in zip(network.keras_layers, policies, strict=True):
        if policy not in ("float32", *_MIXED):
            own.refuse(f"dtype={policy!r} is not supported; use float32 or {' or '.join(_MIXED)}")
        elif policy != precision and (policy in _MIXED or kind in _MULTIPLYING):
            own.refuse(
                f"dtype={policy!r} is not supported beside {precision}, since a job has one "
                "precision; for float32 outputs, end in an Activation of that dtype"
            )

    section: Options = {} if precision == "float32" else {"precision": precision}
    # Only float16 needs loss scaling, since bfloat16 has the range of float32.
    if precision != "mixed_float16":
        return section
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        section["loss_scale"] = {
            "initial_scale": plain(optimizer.initial_scale),
            "dynamic_growth_steps": plain(optimizer.dynamic_growth_steps),
        }
    else:
        section["loss_scale"] = dict(_NO_SCALING)
    return section


def _policy(layer: keras.Layer) -> str:
    computing = layer.forward_layer if isinstance(layer, keras.layers.Bidirectional) else layer
    return str(computing.dtype_policy.name)
