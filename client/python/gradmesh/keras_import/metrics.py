"""Converts one Keras metric to a job's metric, for `losses`.

In a job, a metric's meaning depends on the loss of the same output, so the pair is checked.
"""

from typing import Any

import keras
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
    (metrics.binary_accuracy, "accuracy", _BINARY),
    (metrics.categorical_accuracy, "accuracy", _CATEGORICAL),
    (metrics.sparse_categorical_accuracy, "accuracy", _SPARSE),
    (metrics.top_k_categorical_accuracy, "top_k_accuracy", _CATEGORICAL),
    (metrics.sparse_top_k_categorical_accuracy, "top_k_accuracy", _SPARSE),
    (metrics.mean_absolute_error, "mae", _NOT_SPARSE),
    (metrics.RootMeanSquaredError, "rmse", _NOT_SPARSE),
    (metrics.AUC, "auc", _BINARY + _CATEGORICAL),
    (metrics.Precision, "precision", _BINARY + _CATEGORICAL),
    (metrics.Recall, "recall", _BINARY + _CATEGORICAL),
]


def describe_metric(metric: keras.Metric, loss: Options, masked: bool, review: Review) -> Options:
    """Returns the metric's entry in the job. `loss` is the job's loss for the same output."""
    function, given = internals.wrapped_function(metric)
    source = function or stock_class(metric)
    found = [(kind, fitting) for known, kind, fitting in _KINDS if known is source]
    if not found:
        review.refuse(f"{name_of(function or metric)} is not one of the supported metrics")
        return {}
    [(kind, fitting)] = found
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

    thresholds = keras.tree.flatten(plain(given.get("thresholds")))
    if kind != "auc" and len(thresholds) > 1:
        review.refuse(f"thresholds={thresholds} is not supported; use one metric for each")
    elif kind != "auc":
        given["thresholds"] = thresholds[0]
    message = Metric.DESCRIPTOR.fields_by_name[kind].message_type
    options = translate(given, message, defaults_of(source), review, ignored={"name", "dtype"})
    return {kind: options, "name": metric.name}


def _review_logits(kind: str, is_binary: bool, given: Options, review: Review) -> None:
    """Checks a metric on logits, which gradmesh converts to probabilities and Keras does not."""
    if kind == "accuracy" and is_binary:
        if given.get("threshold") == 0:
            del given["threshold"]
        elif given.get("threshold", 0.5) == 0.5:
            review.refuse(
                "Keras cuts the logits at 0.5, but gradmesh at 0, which is a probability of 0.5; "
                "use BinaryAccuracy(threshold=0), which does the same in Keras"
            )
    elif kind == "auc" and is_binary:
        if not given.pop("from_logits", False):
            review.refuse("its loss has from_logits=True, so it needs that too")
    elif kind not in ("accuracy", "top_k_accuracy"):
        review.refuse("it needs probabilities, but its loss has from_logits=True")
