"""Trains a job's dictionary in Keras 3, as the reference for what gradmesh should compute.

Layers, losses and optimizers are found by their Keras names and given the job's options as they
are, so most new ones need no change here.
"""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np

from harness import assert_same_training, distance, write_jsonl, write_safetensors

os.environ["KERAS_BACKEND"] = "torch"
import keras

LAYERS = {name.lower(): value for name, value in vars(keras.layers).items() if name[0].isupper()}
METRICS = {"rmse": keras.metrics.RootMeanSquaredError, "mae": keras.metrics.MeanAbsoluteError}


def assert_trains_like_keras(run, job, columns, *options, train_rows=37):
    """Trains both from the same random weights, and returns gradmesh's result.

    `columns` maps each feature to its rows. Those after `train_rows` are for evaluation.
    """
    reference = Reference(job, columns)
    folder = run.sandbox.directory
    train, held_out = _rows(columns, 0, train_rows), _rows(columns, train_rows, None)
    files = {
        "train": write_jsonl(folder / "train.jsonl", train),
        "eval": write_jsonl(folder / "eval.jsonl", held_out),
        "shuffle": False,
    }
    initial = reference.weights()
    weights = {"weights": write_safetensors(folder / "initial.safetensors", initial)}

    result = run(job | {"data": job["data"] | files, "model": job["model"] | weights}, *options)

    want = SimpleNamespace(
        losses=reference.train(train),
        evaluation=reference.evaluate(held_out),
        weights=reference.weights(),
    )
    assert_same_training(result, want)
    idle = [name for name in initial if distance(want.weights[name], initial[name]) < 1e-3]
    assert not idle, "these hardly move, so their gradients were not put to the test"
    return result


class Reference:
    def __init__(self, job, columns):
        self._job = job
        self._losses = job["losses"]
        self._model = self._build({name: self._array(name, rows) for name, rows in columns.items()})
        random = np.random.default_rng(0)
        for variable in self._model.trainable_weights:
            variable.assign(random.uniform(-0.5, 0.5, variable.shape))
        [(kind, options)] = [item for item in job["optimizer"].items() if isinstance(item[1], dict)]
        self._model.compile(
            optimizer=keras.optimizers.get({"class_name": kind, "config": options}),
            loss=[_loss_function(spec) for spec in self._losses],
            loss_weights=[spec.get("weight", 1) for spec in self._losses],
            metrics=[
                [_metric(name, spec) for name in spec.get("metrics", [])] for spec in self._losses
            ],
        )

    def weights(self):
        return {variable.path: variable.numpy().copy() for variable in self._model.weights}

    def train(self, columns):
        """Returns the loss of each step."""
        losses = []
        for _ in range(self._job["train"].get("epochs", 1)):
            for batch in self._batches(columns):
                losses.append(self._model.train_on_batch(*batch, return_dict=True)["loss"])
        return losses

    def evaluate(self, columns):
        batches = list(self._batches(columns))
        totals = self._model.evaluate(
            (batch for batch in batches), steps=len(batches), return_dict=True, verbose=0
        )
        return {name: value for name, value in totals.items() if not name.endswith("_loss")}

    def _build(self, arrays):
        inputs, tensors = {}, {}
        previous = None
        for spec in self._job["model"]["layers"]:
            sources = spec.get("inputs") or [previous]
            for name in sources:
                if name not in tensors:
                    inputs[name] = tensors[name] = self._input(name, arrays[name])
            arguments = [tensors[name] for name in sources]
            previous = spec["name"]
            tensors[previous] = _layer(spec)(_unwrapped(arguments))
        self._inputs = list(inputs)
        return keras.Model(inputs, _unwrapped([tensors[spec["output"]] for spec in self._losses]))

    def _input(self, name, array):
        shape = array.shape[1:]
        # Lists of ids without a length are padded to the longest of each batch.
        if shape and self._job["data"]["features"][name] == {"id": {}}:
            shape = (None, *shape[1:])
        return keras.Input(shape, dtype=array.dtype.name, name=name)

    def _batches(self, columns):
        size = self._job["train"]["batch_size"]
        for start in range(0, len(next(iter(columns.values()))), size):
            rows = _rows(columns, start, start + size)
            arrays = {name: self._array(name, values) for name, values in rows.items()}
            labels = [_label(spec, arrays[spec["label"]]) for spec in self._losses]
            ones = np.ones((len(labels[0]), 1), np.float32)
            weights = [arrays.get(spec.get("sample_weight"), ones) for spec in self._losses]
            yield (
                {name: arrays[name] for name in self._inputs},
                _unwrapped(labels),
                _unwrapped(weights),
            )

    def _array(self, name, rows):
        [(kind, options)] = self._job["data"]["features"][name].items()
        return FEATURES[kind](rows, **options)


def _numbers(rows):
    array = np.array(rows, np.float32)
    return array[:, None] if array.ndim == 1 else array


def _ids(rows, length=None, pad_value=0):
    if np.ndim(rows[0]) == 0:
        return np.array(rows, np.int64)
    length = length or max(map(len, rows))
    return keras.utils.pad_sequences(rows, length, "int64", "post", "post", pad_value)


def _sparse(rows, size):
    array = np.zeros((len(rows), size), np.float32)
    for dense, row in zip(array, rows, strict=True):
        np.add.at(dense, row["indices"], row["values"])
    return array


FEATURES = {"number": _numbers, "id": _ids, "sparse": _sparse}


def _rows(columns, start, stop):
    return {name: values[start:stop] for name, values in columns.items()}


def _unwrapped(items):
    return items if len(items) > 1 else items[0]


def _layer(spec):
    [kind] = spec.keys() - {"name", "inputs"}
    options = {
        key: keras.regularizers.L1L2(**value)
        if isinstance(value, dict) and "regularizer" in key
        else value
        for key, value in spec[kind].items()
    }
    return LAYERS[kind.replace("_", "")](name=spec["name"], **options)


def _loss_function(spec):
    function = keras.losses.get(spec["loss"])
    return partial(function, from_logits=True) if spec.get("from_logits") else function


def _label(spec, array):
    # gradmesh reads -1 as 0 here, and Keras does not.
    return np.maximum(array, 0) if spec["loss"] == "binary_crossentropy" else array


def _metric(name, spec):
    if name != "accuracy":
        return METRICS[name](name=name)
    if spec["loss"] != "binary_crossentropy":
        return keras.metrics.SparseCategoricalAccuracy(name=name)
    # gradmesh cuts at a probability of 0.5, and Keras would cut logits there too.
    return keras.metrics.BinaryAccuracy(name, threshold=0 if spec.get("from_logits") else 0.5)
