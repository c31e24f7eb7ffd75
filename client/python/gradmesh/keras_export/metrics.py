"""Adds the compiled metrics of an exported Keras model to its job's `losses`.

A job's metric takes its meaning from the loss of its entry. An output whose loss is traced has no
such loss, so its metrics get an entry with the weight 0, and a loss that suits them.
"""

from typing import Any

import keras

from gradmesh.keras_export.objective import Objective
from gradmesh.keras_export.outputs import Output, Outputs
from gradmesh.keras_import.internals import compiled_metrics
from gradmesh.keras_import.losses import SPARSE
from gradmesh.keras_import.metrics import describe_metric
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.review import Review

type _Metrics = list[tuple[keras.Metric, bool]]


def add_metrics(model: keras.Model, outputs: Outputs, objective: Objective, review: Review) -> None:
    def label_of(symbol: Any) -> Any:
        output = outputs.of(symbol)
        is_sparse = output is not None and _has_class_ids(output, objective)
        return keras.KerasTensor((*symbol.shape[:-1], 1)) if is_sparse else symbol

    try:
        compiled = compiled_metrics(model, outputs.structure, label_of)
    except (KeyError, TypeError, ValueError) as error:
        review.refuse(f"Keras cannot match its metrics to its outputs: {error}")
        return
    for output in outputs.all:
        own = [(metric, weighted) for x, metric, weighted in compiled if x is output.symbol]
        entry = objective.entry_of.get(output.name)
        if entry is None:
            if own:
                review.about(f'output "{output.name}"').refuse("it has metrics, but no label")
        elif "loss" not in entry:
            if own or output.given.get("metrics"):
                _add_beside(entry, output, own, objective, review)
        elif own and "metrics" not in entry:
            entry["metrics"] = _described(own, entry, output, review)
    if trackers := [metric.name for layer in model.layers for metric in layer.metrics]:
        review.note(f"the job does not report the metrics of its layers: {', '.join(trackers)}")


def _has_class_ids(output: Output, objective: Objective) -> bool:
    entry, shape = objective.entry_of.get(output.name, {}), output.symbol.shape
    if "loss" in entry:
        return SPARSE in entry["loss"]
    if (column := objective.columns.get(output.label)) is None or len(shape) < 2:
        return False
    return bool(shape[-1] > 1 and column.rows.shape[1:] in (shape[1:-1], (*shape[1:-1], 1)))


def _described(metrics: _Metrics, entry: Options, output: Output, review: Review) -> list[Options]:
    loss = entry["loss"]
    described: list[Options] = []
    so_far = entry | {"loss": {loss: {}} if isinstance(loss, str) else loss, "metrics": described}
    for metric, weighted in metrics:
        own = review.about(f'the metric "{metric.name}" of "{output.name}"')
        is_masked = output.mask_shape is not None
        described.append(describe_metric(metric, so_far, is_masked, own, weighted))
    return described


def _add_beside(
    entry: Options, output: Output, metrics: _Metrics, objective: Objective, review: Review
) -> None:
    """Measures an output whose loss, in `entry`, is traced."""
    measuring: Options = {"output": output.name, "label": output.label, "weight": 0}
    measuring |= {key: output.given[key] for key in output.given.keys() & {"sample_weight", "mask"}}
    candidates = _stand_ins(output, objective)
    if given := output.given.get("metrics"):
        measuring |= candidates[0] | {"metrics": given}
    else:

        def faults(candidate: Options) -> int:
            _described(metrics, candidate, output, scratch := Review())
            return len(scratch.refusals)

        best = min(candidates, key=faults)
        # Keras's metrics take the output as it is, where a job might take it for logits.
        measuring |= ({"from_logits": False} if "mae" in best["loss"] else {}) | best
        measuring["metrics"] = _described(metrics, measuring, output, review)
    # With a single entry, a job does not put the output's name before those of the metrics.
    is_alike = all(measuring.get(key) == entry.get(key) for key in ("sample_weight", "mask"))
    if (
        objective.entries == [entry]
        and "metrics" not in entry
        and is_alike
        and not output.mask_shape
    ):
        keys = measuring.keys() & {"label", "metrics", "from_logits"}
        entry |= {"prediction": output.name} | {key: measuring[key] for key in keys}
    else:
        objective.entries.append(measuring)


def _stand_ins(output: Output, objective: Objective) -> list[Options]:
    """Returns the losses that the output and its label have the shapes for, the safest first."""
    if _has_class_ids(output, objective):
        return [{"loss": {SPARSE: {}}}]
    return [
        {"loss": {"mae": {}}},
        # Keras's binary metrics take the output as it is, unless they have from_logits.
        {"loss": {"binary_crossentropy": {}}, "from_logits": False},
        {"loss": {"binary_crossentropy": {}}, "from_logits": True},
        {"loss": {"categorical_crossentropy": {}}},
    ]
