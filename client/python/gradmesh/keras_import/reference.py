"""Computes the reference outputs, losses and metrics in Keras, for `comparison`.

The model's variables and settings are the same afterwards.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from gradmesh.keras_import import internals
from gradmesh.keras_import.losses import compiled_metrics
from gradmesh.keras_import.metrics import measure
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.synthetic_data import (
    Array,
    Floats,
    inputs_for,
    is_adapted,
    labels_for,
    varied_weights,
)
from gradmesh.keras_import.variables import adapted_layers

# The weights are perturbed by this relative amount to measure sensitivity to rounding.
_PERTURBATION = 1e-6
_CELLS = (keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell)


@dataclass(frozen=True)
class BatchResult:
    """Keras's results for one batch. `outputs` and `metrics` have an item for each output."""

    outputs: list[Floats]
    loss: float
    metrics: list[list[float]]


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Array]
    # Each output has a pair of labels and sample weights.
    targets: list[tuple[Array, Floats]]
    exact: BatchResult
    # This result comes from slightly perturbed weights, and so shows how far rounding can move the
    # exact one.
    perturbed: BatchResult


@dataclass(frozen=True)
class ReferenceRun:
    """Some training steps with a learning rate of 0, followed by one evaluation batch."""

    weights: dict[str, Floats]
    steps: list[Batch]
    evaluation: Batch


def run_reference(
    model: keras.Model,
    network: Network,
    losses: list[Options],
    weights: Mapping[str, Floats],
    sizes: list[tuple[int, int]],
    positive: bool,
) -> ReferenceRun:
    """Runs Keras on synthetic batches. `sizes` has (rows, length) for each; the last evaluates.

    `positive` is as in `inputs_for`.
    """
    random = np.random.default_rng(0)
    weights = varied_weights(weights, random)
    moved = {
        name: value * (1 + _PERTURBATION * random.standard_normal(value.shape, np.float32))
        for name, value in weights.items()
        if not is_adapted(name)
    }
    exact, perturbed = (_Run(model, network, losses, weights | values) for values in ({}, moved))
    batches = []
    with _deterministic(model), warnings.catch_warnings():
        # Keras's warnings would be about data that the user has never seen.
        warnings.simplefilter("ignore")
        for number, (rows, length) in enumerate(sizes, 1):
            training = number < len(sizes)
            inputs = inputs_for(network, rows, length, positive, random)
            first, second = (run.forward(inputs, training) for run in (exact, perturbed))
            targets = [
                labels_for(loss, _array(output), training, random)
                for loss, output in zip(losses, first[0], strict=True)
            ]
            results = exact.score(*first, targets), perturbed.score(*second, targets)
            batches.append(Batch(inputs, targets, *results))
    return ReferenceRun(weights, batches[:-1], batches[-1])


class _Run:
    """Runs the model on a private copy of its variables. Moving statistics carry across calls."""

    def __init__(
        self,
        model: keras.Model,
        network: Network,
        losses: list[Options],
        weights: Mapping[str, Floats],
    ) -> None:
        self._model = model
        self._graph = network.graph
        self._losses = losses
        self._state = [
            (variable, _padded_to_shape(weights[name], variable))
            for name, variable in network.variables.items()
        ]
        self._terms = internals.compiled_losses(model, internals.output_structure(self._graph))
        self._metrics = compiled_metrics(model, network, losses)

    def forward(self, inputs: Mapping[str, Array], training: bool) -> tuple[list[Any], float]:
        """Returns the outputs, which carry their masks, and the total regularization loss."""
        tensors = keras.tree.pack_sequence_as(
            internals.input_structure(self._graph),
            [keras.ops.convert_to_tensor(array, "float32") for array in inputs.values()],
        )
        with keras.StatelessScope(self._state, collect_losses=True) as scope:
            outputs = self._model(tensors, training=training)
            penalties = sum(float(_array(penalty).sum()) for penalty in self._model.losses)
        self._state = [(variable, scope.get_current_value(variable)) for variable, _ in self._state]
        return keras.tree.flatten(outputs), penalties

    def score(
        self, outputs: list[Any], penalties: float, targets: list[tuple[Array, Floats]]
    ) -> BatchResult:
        total, metrics = penalties, []
        for symbol, spec, output, (labels, weights) in zip(
            self._graph.outputs, self._losses, outputs, targets, strict=True
        ):
            [(loss, factor)] = [term for tensor, *term in self._terms if tensor is symbol]
            prediction = _as_the_loss_expects(output, loss, spec)
            truth = keras.ops.convert_to_tensor(labels, "float32")
            # The weights are copied, because Keras multiplies the mask into them in place.
            value = float(_array(loss(truth, prediction, weights.copy())))
            total += value * (1 if factor is None else float(factor))
            metrics.append(
                [
                    measure(metric, truth, prediction, weights.copy() if weighted else None)
                    for tensor, metric, weighted in self._metrics
                    if tensor is symbol
                ]
            )
        return BatchResult([_array(output) for output in outputs], total, metrics)


def _as_the_loss_expects(output: Any, loss: keras.Loss, spec: Options) -> Any:
    """Applies sigmoid or softmax if the job treats the output as logits and Keras does not."""
    if not spec.get("from_logits") or internals.wrapped_function(loss)[1].get("from_logits"):
        return output
    name = "sigmoid" if "binary_crossentropy" in spec["loss"] else "softmax"
    return keras.layers.Activation(name, name=name, dtype="float32")(output)


@contextmanager
def _deterministic(model: keras.Model) -> Iterator[None]:
    """Temporarily turns off noise and mixed precision, which differ between implementations."""
    with ExitStack() as undo:

        def replace(layer: keras.Layer, name: str, value: Any) -> None:
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        for layer in internals.all_layers(model):
            replace(layer, internals.POLICY_ATTRIBUTE, keras.DTypePolicy("float32"))
            if isinstance(layer, keras.layers.Dropout | keras.layers.GaussianDropout):
                replace(layer, "rate", 0.0)
            elif isinstance(layer, keras.layers.GaussianNoise):
                replace(layer, "stddev", 0.0)
            elif isinstance(layer, _CELLS):
                replace(layer, "dropout", 0.0)
                replace(layer, "recurrent_dropout", 0.0)
        # A Normalization computes with copies of its variables, which mixed precision has rounded.
        for layer in adapted_layers(model):
            replace(layer, "mean", None)
            replace(layer, "variance", None)
            layer.finalize_state()
        yield


def _padded_to_shape(value: Floats, variable: keras.Variable) -> Floats:
    """Pads a truncated embedding table with zeros, which take no memory and add no penalty."""
    whole = np.zeros(variable.shape, np.float32)
    whole[tuple(map(slice, value.shape))] = value
    return whole


def _array(tensor: Any) -> Floats:
    return np.array(keras.ops.convert_to_numpy(tensor), np.float32)
