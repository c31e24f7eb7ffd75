"""Runs a job in both gradmesh and Keras, and compares all that they report."""

from random import Random
from types import SimpleNamespace

import numpy as np

from comparisons import TOLERANCE, assert_same_training, distance
from inputs import write_jsonl, write_safetensors
from jobs import NUMBER, loss, make_job, split

from .model import Network, slice_rows
from .training import Reference

# Neither the rows to train on nor the rest fill their last batch.
ROWS, TRAIN_ROWS = 56, 37
# On this mesh, a job that has no layout of its own gets one that splits every variable.
SPLIT = "data=2,model=2"


def assert_trains_like_keras(run, job, columns, mesh="data=2"):
    """Trains both from the same random weights, and returns gradmesh's result.

    `columns` maps each feature to its rows. Those after TRAIN_ROWS are for evaluation.
    """
    reference = Reference(job, columns)
    folder = run.sandbox.directory
    train, held_out = slice_rows(columns, 0, TRAIN_ROWS), slice_rows(columns, TRAIN_ROWS, None)
    files = {
        "train": write_jsonl(folder / "train.jsonl", train),
        "eval": write_jsonl(folder / "eval.jsonl", held_out),
        "shuffle": False,
    }
    initial = reference.weights()
    weights = {"weights": write_safetensors(folder / "initial.safetensors", initial)}
    job = job | {"data": job["data"] | files, "model": job["model"] | weights}
    if mesh == SPLIT:
        job.setdefault("layout", _split_at_random(initial))
    want = SimpleNamespace(
        losses=reference.train(train),
        evaluation=reference.evaluate(held_out),
        weights=reference.weights(),
    )
    # The bias of attention's keys shifts all scores of a query alike, which softmax ignores.
    moving = [name for name in reference.trainable if not name.endswith("/key/bias")]
    idle = [name for name in moving if distance(want.weights[name], initial[name]) < 1e-3]
    assert not idle, f"{idle} hardly move, so their gradients were not put to the test"

    result = run(job, "--mesh", mesh)

    # Names come first, because they tell which of a job's many small models is wrong.
    wrong = _wrong(result.weights, want.weights) | _wrong(result.evaluation, want.evaluation)
    assert not wrong, f"off by {wrong}"
    assert_same_training(result, want)
    return result


def assert_layers_train_like_keras(run, features, columns, layers, mesh="data=2", **sections):
    """Fits each layer that no other reads to random labels, so one job holds many models."""
    shapes = Network(features, layers, columns).loose_ends()
    random = np.random.default_rng(1)
    labels = {f"{name}_y": random.normal(size=(ROWS, *shape)) for name, shape in shapes.items()}
    job = make_job(
        features | dict.fromkeys(labels, NUMBER),
        layers,
        [loss("mse", name, f"{name}_y") for name in shapes],
        train={"batch_size": 16, "epochs": 2},
        **sections,
    )
    return assert_trains_like_keras(run, job, columns | labels, mesh)


def _wrong(got, want):
    distances = {name: distance(got.get(name, np.nan), value) for name, value in want.items()}
    return {name: f"{off:.1e}" for name, off in distances.items() if off > TOLERANCE}


def _split_at_random(weights):
    random = Random(0)
    choices = [["model"], ["model"], ["data"], ["data+model"], ["data", "model"]]
    rules = {}
    for name, value in weights.items():
        axes = random.choice([axes for axes in choices if len(axes) <= value.ndim])
        rules[name] = random.sample(axes + ["unsharded"] * (value.ndim - len(axes)), value.ndim)
    return split(rules)
