"""Wraps every use of Keras's private attributes, so that a change in Keras breaks one file."""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

import keras

# Setting the public `dtype_policy` property would also change the policies of nested layers.
POLICY_ATTRIBUTE = "_dtype_policy"


def graph_of(model: keras.Model) -> keras.Model | None:
    """Returns the functional model that `model` is or wraps, or None if it has no graph."""
    graph = getattr(model, "_functional", model)
    return graph if hasattr(graph, "_nodes_by_depth") else None


def calls_of(graph: keras.Model) -> list[Any]:
    """Returns a node for each use of a layer or an operation, in topological order."""
    by_depth = graph._nodes_by_depth
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    return [node for node in nodes if not node.is_input]


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """Returns the model and all layers in it, including nested and wrapped layers."""
    return list(model._flatten_layers())


def input_structure(graph: keras.Model) -> Any:
    return graph._inputs_struct


def output_structure(graph: keras.Model) -> Any:
    """Returns the outputs as a call would, which unpacks a list of one."""
    outputs = graph._outputs_struct
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


def producer_of(tensor: keras.KerasTensor) -> Any:
    """Returns the node that computed `tensor`."""
    operation, index, _ = tensor._keras_history
    return operation._inbound_nodes[index]


def mask_of(tensor: Any) -> keras.KerasTensor | None:
    return getattr(tensor, "_keras_mask", None)


def has_loss(model: keras.Model) -> bool:
    return getattr(model, "_compile_loss", None) is not None


def compiled_losses(model: keras.Model, outputs: Any) -> list[tuple[Any, keras.Loss, Any]]:
    """Returns (output, loss, weight) for each loss term.

    Keras's own code matches losses to outputs, on a copy so that the model is not modified.
    """
    given = model._compile_loss
    copy = type(given)(given._user_loss, given._user_loss_weights, output_names=given.output_names)
    copy.build(outputs, outputs)
    return [
        (reduce(getitem, path, outputs), loss, weight)
        for path, loss, weight, _ in copy._flat_losses
    ]


def compiled_metrics(
    model: keras.Model, outputs: Any, label_of: Callable[[keras.KerasTensor], keras.KerasTensor]
) -> list[tuple[keras.KerasTensor, keras.Metric, bool]]:
    """Returns (output, metric, is_weighted) for each metric.

    `label_of` gives an output's label, whose shape decides which metric "accuracy" stands for.
    """
    given = model._compile_metrics
    if given is None:
        return []
    copy = type(given)(
        given._user_metrics, given._user_weighted_metrics, output_names=given.output_names
    )
    copy.build(keras.tree.map_structure(label_of, outputs), outputs)
    return [
        (output, metric, weighted)
        for weighted, groups in ((False, copy._flat_metrics), (True, copy._flat_weighted_metrics))
        for output, group in zip(copy._flatten_y(outputs), groups, strict=True)
        for metric in (group.metrics if group else [])
    ]


def wrapped_function(wrapper: keras.Loss | keras.Metric) -> tuple[Any, dict[str, Any]]:
    """Returns the function that a loss or a metric wraps, or None, and its options.

    `get_config` omits some of these options, such as the `delta` of Huber.
    """
    function = getattr(wrapper, "fn", None) or getattr(wrapper, "_fn", None)
    return function, dict(getattr(wrapper, "_fn_kwargs", {}))


def learning_rate_of(optimizer: keras.Optimizer) -> Any:
    """Returns the variable, schedule or function. The public property gives only a value."""
    return optimizer._learning_rate


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    return bool(optimizer._use_weight_decay(variable))
