"""Converts one Keras metric to a job's metric, for `losses`, and evaluates it for `comparison`.

In a job, a metric's meaning depends on the loss of the same output, so the pair is checked.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import metrics

from gradmesh.keras_import import internals
from gradmesh.keras_import.options import (
    Options,
    config_of,
    defaults_of,
    name_of,
    plain,
    refuse_overrides,
    stock_class,
    translate,
)
from gradmesh.keras_import.review import Review
from gradmesh.v1.job_pb2 import Metric

_BINARY = ("binary_crossentropy",)
_CATEGORICAL = ("categorical_crossentropy",)
_SPARSE = ("sparse_categorical_crossentropy",)
_NOT_SPARSE = ("mse", "mae", "huber", *_BINARY, *_CATEGORICAL)
# Each entry has Keras's function or class, the job's name for it, and the losses with which the two
# compute the same value.
_KINDS: list[tuple[Any, str, tuple[str, ...]]] = [
    (metrics.binary_accuracy, "binary_accuracy", _NOT_SPARSE),
    (metrics.categorical_accuracy, "categorical_accuracy", _NOT_SPARSE),
    (metrics.sparse_categorical_accuracy, "accuracy", _SPARSE),
    (metrics.top_k_categorical_accuracy, "top_k_accuracy", _CATEGORICAL),
    (metrics.sparse_top_k_categorical_accuracy, "top_k_accuracy", _SPARSE),
    (metrics.mean_absolute_error, "mae", _NOT_SPARSE),
    (metrics.mean_squared_error, "mse", _NOT_SPARSE),
    (metrics.mean_absolute_percentage_error, "mape", _NOT_SPARSE),
    (metrics.mean_squared_logarithmic_error, "msle", _NOT_SPARSE),
    (metrics.RootMeanSquaredError, "rmse", _NOT_SPARSE),
    (metrics.R2Score, "r2", _NOT_SPARSE),
    (metrics.CosineSimilarity, "cosine_similarity", _NOT_SPARSE),
    (metrics.binary_crossentropy, "crossentropy", _BINARY),
    (metrics.categorical_crossentropy, "crossentropy", _CATEGORICAL),
    (metrics.sparse_categorical_crossentropy, "crossentropy", _SPARSE),
    (metrics.AUC, "auc", _BINARY + _CATEGORICAL),
    (metrics.Precision, "precision", _BINARY + _CATEGORICAL),
    (metrics.Recall, "recall", _BINARY + _CATEGORICAL),
    (metrics.F1Score, "f1", _BINARY + _CATEGORICAL),
    (metrics.FBetaScore, "f1", _BINARY + _CATEGORICAL),
]
# These metrics read only the order of an output's units, which logits share with probabilities.
_BY_ORDER = ("accuracy", "categorical_accuracy", "top_k_accuracy")


def describe_metric(
    metric: keras.Metric, loss: Options, masked: bool, review: Review, weighted: bool = False
) -> Options:
    """Returns the metric's entry in the job.

    `loss` is the job's loss for the same output, with the metrics that come before this one.
    """
    function, given = internals.wrapped_function(metric)
    found = [each for each in _KINDS if each[0] is function or each[0] is stock_class(metric)]
    if not found:
        review.refuse(f"{name_of(function or metric)} is not one of the supported metrics")
        return {}
    [(source, kind, fitting)] = found
    [loss_kind] = loss["loss"]
    refuse_overrides(metric, review)
    if loss_kind not in fitting:
        review.refuse(f"it is {name_of(source)}, which needs the loss {' or '.join(fitting)}")
    if function is None:
        given = config_of(metric, review)
        if masked:
            review.refuse(
                "Keras includes masked steps in this metric, and gradmesh leaves them out; to "
                'accept that difference, move it from compile to losses=[{"metrics": [...]}]'
            )
    if loss.get("from_logits"):
        _review_logits(kind, loss_kind in _BINARY, given, review)
    if kind == "crossentropy" and given.get("ignore_class") == loss.get("ignore_class"):
        given.pop("ignore_class", None)
    if kind == "binary_accuracy":
        given["thresholds"] = given.pop("threshold", None)
    if kind == "f1":
        _review_f_score(given, review)

    thresholds = keras.tree.flatten(plain(given.get("thresholds")))
    if kind != "auc" and len(thresholds) > 1:
        review.refuse(f"thresholds={thresholds} is not supported; use one metric for each")
    elif kind != "auc":
        given["thresholds"] = thresholds[0]
    if _is_accuracy_of(loss_kind, kind, given):
        kind, given = "accuracy", {}
    message = Metric.DESCRIPTOR.fields_by_name[kind].message_type
    options = translate(given, message, defaults_of(source), review, ignored={"name", "dtype"})
    described = {kind: options, "name": _unique_name(metric.name, weighted, loss)}
    return described | ({"weighted": True} if weighted else {})


def measure(metric: keras.Metric, truth: Any, prediction: Any, weights: Any | None) -> float:
    """Returns Keras's value for one batch, and leaves the metric's state as it is."""
    if not metric.variables:
        # Such a metric makes its variables in its first update, so a copy takes its place.
        metric = type(metric).from_config(metric.get_config())
    with keras.StatelessScope():
        metric.reset_state()
        metric.update_state(truth, prediction, sample_weight=weights)
        return float(np.mean(keras.ops.convert_to_numpy(metric.result()), dtype=np.float32))


def _is_accuracy_of(loss_kind: str, kind: str, given: Options) -> bool:
    """Returns whether the metric is what a job's plain `accuracy` means for this loss."""
    if kind == "binary_accuracy":
        return loss_kind in _BINARY and given["thresholds"] in (None, 0.5)
    return kind == "categorical_accuracy" and loss_kind in _CATEGORICAL


def _unique_name(name: str, weighted: bool, loss: Options) -> str:
    """Returns the name under which Keras logs a metric, which changes if it is taken."""
    taken = {each.get("name") for each in loss.get("metrics", [])}
    if weighted and name in taken:
        name = f"weighted_{name}"
    numbered = (f"{name}_{number}" for number in range(1, len(taken) + 1))
    return next(each for each in (name, *numbered) if each not in taken)


def _review_f_score(given: Options, review: Review) -> None:
    given["convention"] = "keras"
    if given["average"] is None:
        given["average"] = "macro"
        review.note("it has a value for each class; the job reports their mean, as `macro` does")


def _review_logits(kind: str, is_binary: bool, given: Options, review: Review) -> None:
    """Checks a metric on logits, which gradmesh converts to probabilities and Keras does not."""
    if kind == "binary_accuracy" and is_binary:
        threshold = given.get("threshold", 0.5)
        if threshold == 0.5:
            review.refuse(
                "Keras cuts the logits at 0.5, but gradmesh at 0, which is a probability of 0.5; "
                "use BinaryAccuracy(threshold=0), which does the same in Keras"
            )
        given["threshold"] = (1 + math.tanh(threshold / 2)) / 2
    elif kind == "crossentropy" or (kind == "auc" and is_binary):
        if not given.pop("from_logits", False):
            review.refuse("its loss has from_logits=True, so it needs that too")
    elif kind not in _BY_ORDER and (kind != "f1" or given["threshold"] is not None):
        review.refuse("it needs probabilities, but its loss has from_logits=True")
