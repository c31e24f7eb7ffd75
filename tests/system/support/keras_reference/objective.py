"""Computes one item of a job's losses, with its metrics, in Keras."""

import numpy as np
from keras import losses, metrics, ops

BINARY = "binary_crossentropy"
CATEGORICAL = "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"
LOSSES = {
    "mse": losses.MeanSquaredError,
    "mae": losses.MeanAbsoluteError,
    "huber": losses.Huber,
    BINARY: losses.BinaryCrossentropy,
    CATEGORICAL: losses.CategoricalCrossentropy,
    SPARSE: losses.SparseCategoricalCrossentropy,
}
METRICS = {
    "rmse": metrics.RootMeanSquaredError,
    "mae": metrics.MeanAbsoluteError,
    "auc": metrics.AUC,
    "precision": metrics.Precision,
    "recall": metrics.Recall,
    (BINARY, "accuracy"): metrics.BinaryAccuracy,
    (CATEGORICAL, "accuracy"): metrics.CategoricalAccuracy,
    (CATEGORICAL, "top_k_accuracy"): metrics.TopKCategoricalAccuracy,
    (CATEGORICAL, "perplexity"): metrics.CategoricalCrossentropy,
    (SPARSE, "accuracy"): metrics.SparseCategoricalAccuracy,
    (SPARSE, "top_k_accuracy"): metrics.SparseTopKCategoricalAccuracy,
    (SPARSE, "perplexity"): metrics.SparseCategoricalCrossentropy,
}


class Objective:
    def __init__(self, spec):
        self._spec = spec
        self.output = spec["output"]
        self._kind, options = _kind_and_options(spec["loss"])
        shared = {key: spec[key] for key in ("reduction", "from_logits") if key in spec}
        self._loss = LOSSES[self._kind](**options, **shared)

    def loss(self, arrays, prediction, training):
        label = self._label(arrays)
        weights = arrays.get(self._spec.get("sample_weight"))
        if training and "class_weight" in self._spec:
            by_class = self._class_weights(label)
            weights = by_class if weights is None else by_class * weights
        mask = getattr(prediction, "_keras_mask", None)
        if weights is not None and mask is not None:
            # Keras multiplies them in place, which on PyTorch does not broadcast.
            weights = weights * np.ones(mask.shape, np.float32)
        return self._spec.get("weight", 1) * self._loss(label, prediction, weights)

    def metrics(self, arrays, prediction):
        """Gives Keras probabilities, as it would cut logits at 0.5, and no sample weights."""
        label, mask = self._label(arrays), getattr(prediction, "_keras_mask", None)
        if self._spec.get("from_logits"):
            prediction = (ops.sigmoid if self._kind == BINARY else ops.softmax)(prediction)
        if mask is not None:
            label, prediction = label[mask.numpy()], prediction[mask]
        values = {}
        for spec in self._spec.get("metrics", []):
            kind, options = _kind_and_options(spec)
            metric = (METRICS.get(kind) or METRICS[self._kind, kind])(**options)
            value = float(metric(label, prediction))
            name = spec.get("name", kind) if isinstance(spec, dict) else kind
            values[name] = np.exp(value) if kind == "perplexity" else value
        return values

    def _label(self, arrays):
        label = arrays[self._spec["label"]]
        # gradmesh reads -1 as 0 here, and Keras does not.
        return np.maximum(label, 0) if self._kind == BINARY else label

    def _class_weights(self, label):
        """Keras takes class weights only for a model with one output and one class a row."""
        classes = label.argmax(-1) if self._kind == CATEGORICAL else label.round()
        weigh = np.vectorize(lambda c: self._spec["class_weight"].get(c, 1), [np.float32])
        return weigh(classes).reshape(len(label), -1)


def _kind_and_options(spec):
    if isinstance(spec, str):
        return spec, {}
    [kind] = spec.keys() - {"name"}
    return kind, spec[kind]
