"""Runs an imported model in the engine, and refuses it if Keras computes something else.

The rest of the importer detects only known incompatibilities. This numerical check finds the
others, such as a hook, a modified attribute, or a mask that Keras drops.

The engine reports losses but not outputs. Each output therefore gets a second loss, its distance
from Keras's output, which is zero as long as the two agree.
"""

import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from gradmesh.errors import BadInputError, ExportError, GradmeshError
from gradmesh.executable import find_program
from gradmesh.job import Job
from gradmesh.keras_import.losses import label_feature
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.optimizer import frozen_groups
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.reference import Batch, ReferenceRun, run_reference
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.synthetic_data import EMBEDDING_ROWS
from gradmesh.keras_import.weights import ImportedModel
from gradmesh.local import run
from gradmesh.status import Result

# Each tuple has the batch sizes of three training steps and one evaluation. A large model gets the
# second tuple.
_ROW_COUNTS = ((8, 8, 5, 7), (2, 2, 1, 2))
# Each tuple has the sequence lengths of those four batches. The second is tried for models with
# wide windows, and the third for labels that need a fixed length.
_LENGTHS = ((9, 12, 7, 10), (67, 70, 65, 68), (64, 64, 64, 64))
# These limits keep a comparison to a few seconds. Staged inputs and outputs cost far more for each
# value than activations do.
_MOST_WEIGHTS = 50_000_000
_MOST_ACTIVATIONS = 300_000_000
_MOST_STAGED_VALUES = 4_000_000

# These tolerances are relative to the loss, and to an output's spread over the rows.
_LOSS_TOLERANCE = 1e-4
_OUTPUT_TOLERANCE = 1e-3


class MetricDiffersError(ExportError):
    """The outputs agree with Keras's, but a metric does not. A trace would keep that metric."""


class _Difference(NamedTuple):
    text: str
    is_in_metric: bool = False


class _NotComparedError(Exception):
    """The comparison cannot run with the batch shapes that were tried."""


def compare_with_keras(
    model: keras.Model,
    network: Network,
    imported: ImportedModel,
    losses: list[Options],
    review: Review,
) -> None:
    """Runs the comparison, and records its outcome in `review`.

    A difference becomes a refusal, and agreement clears the review's doubts. If the comparison
    cannot run, the review gets a warning that says why.

    Raises:
        MetricDiffersError: The first difference is in a metric, and no doubt could explain it.
    """
    obstacles: list[Exception] = []
    is_open = any(None in tensor.shape[1:] for tensor in network.inputs.values())
    for positive, lengths in product((False, True), _LENGTHS if is_open else _LENGTHS[:1]):
        try:
            find_program(None)
            sizes = list(zip(_row_counts(network, max(lengths)), lengths, strict=True))
            comparison = _ComparisonJob(
                network, losses, _record(model, network, losses, imported, sizes, positive)
            )
            difference = comparison.first_difference(imported.layers)
        except (_NotComparedError, BadInputError) as obstacle:
            obstacles.append(obstacle)
            continue
        except (GradmeshError, OSError) as obstacle:
            obstacles.append(obstacle)
            break
        if difference is None:
            review.doubts.clear()
            return
        review.refuse(difference.text)
        if difference.is_in_metric and not review.doubts:
            review.conclude(MetricDiffersError)
        return
    review.note(f"its layers were checked, but it was not run beside Keras: {obstacles[0]}")


def _row_counts(network: Network, length: int) -> tuple[int, ...]:
    """Returns the largest batch sizes within the limits, or raises _NotComparedError."""

    def values(tensors: list[keras.KerasTensor]) -> int:
        return sum(math.prod(size or length for size in x.shape[1:]) for x in tensors)

    weights = sum(
        math.prod(variable.shape)
        for name, variable in network.variables.items()
        if not name.endswith("/embeddings")
    )
    if weights > _MOST_WEIGHTS:
        raise _NotComparedError(f"it has {weights:,} weights outside its embeddings")
    activations = values(network.tensors)
    staged = values(network.graph.inputs) + 2 * values(network.graph.outputs)
    for counts in _ROW_COUNTS:
        rows = sum(counts)
        if rows * activations <= _MOST_ACTIVATIONS and rows * staged <= _MOST_STAGED_VALUES:
            return counts
    raise _NotComparedError(f"one row takes {activations + staged:,} values")


def _record(
    model: keras.Model,
    network: Network,
    losses: list[Options],
    imported: ImportedModel,
    sizes: list[tuple[int, int]],
    positive: bool,
) -> ReferenceRun:
    try:
        record = run_reference(model, network, losses, imported.weights, sizes, positive)
    # Each Keras back end raises its own exception types.
    except Exception as error:
        # Keras adds colours and a list of arguments to the messages of its layers.
        text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received")[0]
        cause = " ".join(text.split())
        raise _NotComparedError(f"Keras fails on synthetic data: {cause}") from error
    for batch in (*record.steps, record.evaluation):
        if not math.isfinite(batch.exact.loss + sum(x.sum() for x in batch.exact.outputs)):
            raise _NotComparedError("Keras's results on synthetic data are not finite")
    return record


class _ComparisonJob:
    """A job that repeats Keras's reference run, with the tolerances for its results."""

    def __init__(self, network: Network, losses: list[Options], record: ReferenceRun) -> None:
        self._network = network
        self._losses = losses
        self._record = record
        batches = [*record.steps, record.evaluation]
        self._loss_tolerance = max(_tolerance(b.exact.loss, b.perturbed.loss) for b in batches)
        self._output_tolerances = [
            max(_output_tolerance(batch, index) for batch in batches)
            for index in range(len(losses))
        ]

    def first_difference(self, layers: list[Options]) -> _Difference | None:
        with tempfile.TemporaryDirectory() as folder:
            result = run(self._job(layers), out=Path(folder, "run"), progress=False)
            return next(self._differences(result), None)

    def _differences(self, result: Result) -> Iterator[_Difference]:
        """Yields each difference. Those of the evaluation come first, since they name an output."""
        batch, evaluation = self._record.evaluation, result.evaluation
        for index, loss in enumerate(self._losses):
            output = loss["output"]
            distance = evaluation[f"{output}_{index}_distance"]
            if not distance <= self._output_tolerances[index]:
                yield _Difference(
                    f'in evaluation, on {_describe(batch)}, its output "{output}" differs from '
                    f"Keras's by {distance:.3g} on average"
                )
            for position, metric in enumerate(loss.get("metrics", [])):
                got = evaluation[f"{output}_{index}_{position}"]
                right, perturbed = (
                    a.metrics[index][position] for a in (batch.exact, batch.perturbed)
                )
                if not abs(got - right) <= _tolerance(right, perturbed):
                    yield _Difference(
                        f'on {_describe(batch)}, the metric "{metric["name"]}" of "{output}" is '
                        f"{got:.6g}, but {right:.6g} in Keras",
                        is_in_metric=True,
                    )
        steps = [line["loss"] for line in result.metrics if "loss" in line]
        totals = [("training", *pair) for pair in zip(self._record.steps, steps, strict=True)]
        totals.append(("evaluation", batch, evaluation["loss"]))
        for mode, batch, total in totals:
            if not abs(total - batch.exact.loss) <= 2 * self._loss_tolerance:
                yield _Difference(
                    f"in {mode}, on {_describe(batch)}, its outputs or loss differ from Keras's"
                )

    def _job(self, layers: list[Options]) -> Job:
        network, record = self._network, self._record
        features: Options = {
            name: {"id" if name in network.id_inputs else "number": {}} for name in network.inputs
        }
        terms = []
        for index, loss in enumerate(self._losses):
            label, weight, original = _columns_of(index)
            features |= {label: label_feature(loss), weight: {"number": {}}}
            features[original] = {"number": {}}
            metrics = [
                metric | {"name": f"{index}_{position}"}
                for position, metric in enumerate(loss.get("metrics", []))
            ]
            distance = {
                "output": loss["output"],
                "label": original,
                "loss": "mae",
                "weight": self._loss_tolerance / self._output_tolerances[index],
                "metrics": [{"mae": {}, "name": f"{index}_distance"}],
            }
            terms += [
                loss | {"label": label, "sample_weight": weight, "metrics": metrics},
                distance,
            ]
        tables = {"train": _table(record.steps), "eval": _table([record.evaluation])}
        return Job(
            model=ImportedModel([_reduced(layer) for layer in layers], record.weights),
            data=tables | {"features": features, "shuffle": False},
            losses=terms,
            optimizer={"sgd": {"learning_rate": 0}} | frozen_groups(network),
            train={"batch_size": len(record.steps[0].exact.outputs[0])},
            checkpoint={"enabled": False},
            resources={"device": "cpu"},
        )


def _tolerance(value: float, perturbed: float) -> float:
    return _LOSS_TOLERANCE * abs(value) + 10 * abs(value - perturbed) + 1e-6


def _output_tolerance(batch: Batch, index: int) -> float:
    output, perturbed = batch.exact.outputs[index], batch.perturbed.outputs[index]
    rounding = 10 * np.abs(output - perturbed) + 1e-6 * np.abs(output) + 1e-12
    return float(np.mean(_OUTPUT_TOLERANCE * np.abs(output - output.mean(0)) + rounding))


def _columns_of(index: int) -> list[str]:
    """Names the columns with an output's labels, sample weights and reference values.

    The names contain "/", so they cannot collide with a Keras input's name.
    """
    return [f"{role}/{index}" for role in ("label", "weight", "keras")]


def _table(batches: list[Batch]) -> dict[str, list[Any]]:
    table: dict[str, list[Any]] = {}
    for batch in batches:
        columns = dict(batch.inputs)
        for index, targets in enumerate(batch.targets):
            arrays = *targets, batch.exact.outputs[index]
            columns |= zip(_columns_of(index), arrays, strict=True)
        for name, rows in columns.items():
            table.setdefault(name, []).extend(rows.tolist())
    return table


def _reduced(options: Options) -> Options:
    """Returns a layer's options with dropout and noise off, and its embedding table truncated."""
    reduced: Options = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            reduced[name] = _reduced(dict(value))
        elif name in ("rate", "dropout", "recurrent_dropout", "stddev"):
            reduced[name] = 0
        else:
            reduced[name] = min(value, EMBEDDING_ROWS) if name == "input_dim" else value
    return reduced


def _describe(batch: Batch) -> str:
    shapes = ", ".join(f"{name} {list(rows.shape)}" for name, rows in batch.inputs.items())
    return f"synthetic data ({shapes})"
