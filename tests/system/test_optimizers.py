"""Exact updates against Keras, and lazy ones against Keras's formulas in float64."""

from collections import defaultdict

import numpy as np
import pytest

from harness import assert_close, distance, write_jsonl, write_safetensors
from jobs import BY_ROWS, ID, NUMBER, layer, loss, make_job, split
from keras_reference import assert_trains_like_keras

# Wider than any vector register and a multiple of none, so that tails are tested too.
WIDTH = 19
PENALTY = {"l1": 0.002, "l2": 0.01}
OPTIMIZERS = {
    "sgd": {"sgd": {}},
    "momentum": {"sgd": {"learning_rate": 0.05, "momentum": 0.8}},
    "nesterov": {"sgd": {"learning_rate": 0.05, "momentum": 0.8, "nesterov": True}},
    "adagrad": {"adagrad": {"learning_rate": 0.1}},
    "adagrad with options": {
        "adagrad": {"learning_rate": 0.02, "initial_accumulator_value": 0, "epsilon": 1e-3}
    },
    "rmsprop": {"rmsprop": {}},
    "rmsprop with momentum": {
        "rmsprop": {"learning_rate": 0.005, "rho": 0.8, "momentum": 0.7, "epsilon": 1e-4}
    },
    "adam": {"adam": {}},
    "adam with options": {
        "adam": {"learning_rate": 0.02, "beta_1": 0.7, "beta_2": 0.9, "epsilon": 1e-3}
    },
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_exact_updates_are_those_of_a_dense_optimizer(run, name):
    # A batch touches few rows of the tables, so most rows move by momentum or penalty alone.
    random = np.random.default_rng(0)
    rows = 56
    columns = {
        "id": random.integers(25, size=rows),
        "few": [{"indices": random.choice(30, 2), "values": [1, -0.5]} for _ in range(rows)],
        "y": random.normal(size=rows),
    }
    table = {"input_dim": 27, "output_dim": WIDTH}
    layers = [
        layer("embedding", "table", "id", **table),
        layer("embedding", "penalised", "id", **table, embeddings_regularizer=PENALTY),
        layer("dense", "sparse", "few", units=WIDTH),
        layer("add", "sum", "table", "penalised", "sparse"),
        layer("dense", "hidden", units=5, activation="tanh", kernel_regularizer=PENALTY),
        layer("dense", "score", units=1),
    ]
    job = make_job(
        {"id": ID, "few": {"sparse": {"size": 30}}, "y": NUMBER},
        layers,
        [loss("mse", "score", metrics=["rmse"])],
        optimizer=OPTIMIZERS[name],
        train={"batch_size": 8, "epochs": 2},
    )

    assert_trains_like_keras(run, job, columns)


# Each takes a gradient, the step's number and the slots, which it updates, and returns the change.
def sgd(g, t, slots, learning_rate, momentum, nesterov=False):
    slots["m"] = momentum * slots["m"] - learning_rate * g
    return momentum * slots["m"] - learning_rate * g if nesterov else slots["m"]


def adagrad(g, t, slots, learning_rate, initial_accumulator_value, epsilon):
    slots["a"] = slots["a"] + g**2
    return -learning_rate * g / np.sqrt(initial_accumulator_value + slots["a"] + epsilon)


def rmsprop(g, t, slots, learning_rate, rho, momentum, epsilon):
    slots["v"] = rho * slots["v"] + (1 - rho) * g**2
    slots["m"] = momentum * slots["m"] + learning_rate * g / np.sqrt(slots["v"] + epsilon)
    return -slots["m"]


def adam(g, t, slots, learning_rate, beta_1, beta_2, epsilon):
    slots["m"] = beta_1 * slots["m"] + (1 - beta_1) * g
    slots["v"] = beta_2 * slots["v"] + (1 - beta_2) * g**2
    rate = learning_rate * np.sqrt(1 - beta_2**t) / (1 - beta_1**t)
    return -rate * slots["m"] / (np.sqrt(slots["v"]) + epsilon)


RULES = {"sgd": sgd, "adagrad": adagrad, "rmsprop": rmsprop, "adam": adam}


def fit_table(table, batches, optimizer, lazy):
    """Returns the losses and the table after fitting its rows to labels under mse."""
    [(kind, options)] = optimizer.items()
    table, losses = table.astype(np.float64), []
    slots = [defaultdict(float) for _ in table]
    for step, (ids, labels) in enumerate(batches, 1):
        errors = table[ids] - labels
        gradient = PENALTY["l1"] * np.sign(table) + 2 * PENALTY["l2"] * table
        np.add.at(gradient, ids, 2 * errors / errors.size)
        rows = np.unique(ids) if lazy else np.arange(len(table))
        penalty = PENALTY["l1"] * abs(table[rows]) + PENALTY["l2"] * table[rows] ** 2
        losses.append(np.mean(errors**2) + penalty.sum())
        for row in rows:
            table[row] += RULES[kind](gradient[row], step, slots[row], **options)
    return np.array(losses), table


@pytest.mark.parametrize(
    "name", ["nesterov", "adagrad with options", "rmsprop with momentum", "adam with options"]
)
def test_lazy_updates_and_penalises_only_the_rows_of_the_batch(run, tmp_path, name):
    random = np.random.default_rng(0)
    ids, labels = random.integers(11, size=(8, 5)), random.normal(size=(8, 5, WIDTH))
    initial = random.uniform(-0.5, 0.5, (12, WIDTH)).astype(np.float32)
    write_jsonl(tmp_path / "train.jsonl", {"id": ids.ravel(), "y": labels.reshape(-1, WIDTH)})
    tables = ["whole", "split"]
    weights = {f"{table}/embeddings": initial for table in tables}
    options = {"input_dim": 12, "output_dim": WIDTH, "embeddings_regularizer": PENALTY}
    job = make_job(
        {"id": ID, "y": NUMBER},
        [layer("embedding", table, "id", **options) for table in tables],
        [loss("mse", table) for table in tables],
        model={"weights": write_safetensors(tmp_path / "initial.safetensors", weights)},
        optimizer=OPTIMIZERS[name] | {"sparse_updates": "lazy"},
        train={"batch_size": 5},
        layout=split({"split/embeddings": BY_ROWS}),
    )

    result = run(job, "--mesh", "model=2")

    batches = list(zip(ids, labels, strict=True))
    losses, lazy = fit_table(initial, batches, OPTIMIZERS[name], lazy=True)
    _, exact = fit_table(initial, batches, OPTIMIZERS[name], lazy=False)
    assert distance(lazy, exact) > 1e-2
    assert_close(result.losses, 2 * losses)
    assert_close(result.weights, dict.fromkeys(weights, lazy))
    for trained in result.weights.values():
        np.testing.assert_array_equal(trained[11], initial[11], "a row that no batch touches")
