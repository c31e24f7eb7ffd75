"""Compares optimizers with Keras. A job holds many copies of a model, each in its own group."""

from copy import deepcopy

import numpy as np
import pytest

from comparisons import assert_close, distance
from inputs import write_jsonl, write_safetensors
from jobs import BY_COLUMNS, BY_ROWS, FROZEN, ID, NUMBER, layer, loss, make_job, split
from keras_reference import ROWS, SPLIT, assert_trains_like_keras, fit_table

# Rows are wider than any vector register and a multiple of none, so that tails are tested too.
WIDTH = 19
PENALTY = {"l1": 0.002, "l2": 0.01}
METHODS = ["sgd", "adagrad", "rmsprop", "adam", "adamw", "adadelta", "ftrl", "lamb", "lion"]
DECAY = {"weight_decay": 0.3, "exclude_from_weight_decay": ["bias", "_spar.e/"]}
BETAS = {"learning_rate": 0.02, "beta_1": 0.7, "beta_2": 0.8}
WITH_OPTIONS = {
    "sgd": {"sgd": {"learning_rate": 0.05, **DECAY}},
    "momentum": {"sgd": {"learning_rate": 0.05, "momentum": 0.8}},
    "nesterov": {"sgd": {"learning_rate": 0.05, "momentum": 0.8, "nesterov": True, **DECAY}},
    "adagrad": {
        "adagrad": {"learning_rate": 0.02, "initial_accumulator_value": 0, "epsilon": 1e-3, **DECAY}
    },
    "rmsprop": {
        "rmsprop": {"learning_rate": 0.005, "rho": 0.8, "momentum": 0.7, "epsilon": 1e-4, **DECAY}
    },
    "centered": {"rmsprop": {"learning_rate": 0.005, "centered": True, "epsilon": 1e-4}},
    "centered_momentum": {"rmsprop": {"learning_rate": 0.005, "centered": True, "momentum": 0.5}},
    "adam": {"adam": {**BETAS, "epsilon": 1e-3, **DECAY}},
    "amsgrad": {"adam": {**BETAS, "amsgrad": True}},
    "adamw": {"adamw": {**BETAS, "epsilon": 1e-3, "amsgrad": True, **DECAY}},
    "adamw_own_decay": {"adamw": {"learning_rate": 0.03}},
    "adadelta": {"adadelta": {"learning_rate": 0.5, "rho": 0.8, "epsilon": 1e-4, **DECAY}},
    "ftrl": {
        "ftrl": {
            "learning_rate": 0.1,
            "l1_regularization_strength": 0.002,
            "l2_regularization_strength": 0.2,
            "l2_shrinkage_regularization_strength": 0.05,
            "beta": 0.3,
        }
    },
    "ftrl_power": {
        "ftrl": {
            "learning_rate": 0.1,
            "learning_rate_power": -0.3,
            "initial_accumulator_value": 0.5,
            **DECAY,
        }
    },
    "lamb": {"lamb": {**BETAS, "epsilon": 1e-3, **DECAY}},
    "lion": {"lion": {**BETAS, **DECAY}},
}
# At its own learning rate, Adadelta would hardly move.
WITH_DEFAULTS = {f"default_{kind}": {kind: {}} for kind in METHODS} | {
    "default_adadelta": {"adadelta": {"learning_rate": 1.0}}
}
LAYOUT = split(
    {
        ".*_(table|sparse)/(embeddings|kernel)": BY_ROWS,
        ".*_penalised/embeddings": ["data", "model"],
        ".*_hidden/kernel": BY_COLUMNS,
        ".*_hidden/bias": ["model"],
        ".*_score/kernel": BY_ROWS,
    }
)


def check(run, groups, mesh, **optimizer):
    """Trains a model for each of `groups`, and one more that is left to `optimizer`."""
    # A batch touches few embedding rows, so most rows move by momentum or penalty alone.
    random = np.random.default_rng(0)
    columns = {
        "id": random.integers(25, size=ROWS),
        "few": [{"indices": random.choice(30, 2), "values": [1, -0.5]} for _ in range(ROWS)],
        "y": random.normal(1, size=ROWS),
    }
    table = {"input_dim": 27, "output_dim": WIDTH}
    hidden = {"units": 5, "activation": "tanh", "kernel_regularizer": PENALTY}
    layers, losses = [], []
    for name in [*groups, "rest"]:
        parts = [
            layer("embedding", f"{name}_table", "id", **table),
            layer("embedding", f"{name}_penalised", "id", **table, embeddings_regularizer=PENALTY),
            layer("dense", f"{name}_sparse", "few", units=WIDTH),
        ]
        layers += [
            *parts,
            layer("add", f"{name}_sum", *(part["name"] for part in parts)),
            layer("dense", f"{name}_hidden", **hidden),
            layer("dense", f"{name}_score", units=1),
        ]
        losses.append(loss("mse", f"{name}_score"))
    matched = [{"match": f"{name}_[a-z]+/.*"} | group for name, group in groups.items()]
    job = make_job(
        {"id": ID, "few": {"sparse": {"size": 30}}, "y": NUMBER},
        layers,
        losses,
        optimizer=optimizer | {"groups": matched},
        train={"batch_size": 8, "epochs": 2},
        **{"layout": LAYOUT} if mesh == SPLIT else {},
    )
    assert_trains_like_keras(run, job, columns, mesh)


@pytest.mark.parametrize("mesh", ["data=1", SPLIT])
def test_exact_updates_are_those_of_a_dense_optimizer(run, mesh):
    check(run, WITH_DEFAULTS | WITH_OPTIONS, mesh, adagrad={"learning_rate": 0.1})


def test_schedules_and_what_groups_take_from_the_job(run):
    # Ten steps reach past the end of each decay.
    decay, warmup = {"decay_steps": 4}, {"warmup_steps": 3}
    schedules = {
        "warmup": {"warmup": warmup},
        "cosine": {"cosine_decay": decay},
        "exponential": {"exponential_decay": {**decay, "decay_rate": 0.3}},
        "stairs": {"exponential_decay": {**decay, **warmup, "decay_rate": 0.3, "staircase": True}},
        "linear": {"polynomial_decay": decay},
        "square": {"polynomial_decay": {**decay, **warmup, "power": 2, "end_learning_rate": 0.01}},
        "cycle": {"polynomial_decay": {**decay, "power": 0.5, "cycle": True}},
        "pieces": {"piecewise_constant_decay": {"boundaries": [0, 6], "values": [0.1, 0.01, 0.04]}},
    }
    groups = {name: {"schedule": schedule} for name, schedule in schedules.items()}
    groups |= {name: WITH_OPTIONS[name] for name in ("adamw", "rmsprop", "lamb")}
    # Ftrl divides by the rate, so it cannot warm up from zero.
    groups["ftrl"] = WITH_OPTIONS["ftrl"] | groups["exponential"]
    check(
        run,
        groups,
        "data=2",
        sgd={"learning_rate": 0.05, "momentum": 0.5, **DECAY},
        schedule={"cosine_decay": {"decay_steps": 5, "warmup_steps": 2, "alpha": 0.2}},
    )


@pytest.mark.parametrize(
    "clipping", [{"clipnorm": 0.4}, {"global_clipnorm": 4}, {"clipvalue": 0.05}], ids=min
)
def test_clipping_spans_shards_and_groups(run, clipping):
    groups = {name: WITH_OPTIONS[name] for name in ("sgd", "adam")} | {"frozen": FROZEN}
    check(run, groups, SPLIT, sgd={"learning_rate": 0.1}, **clipping)


def test_lazy_updates_and_penalises_only_the_rows_of_the_batch(run, tmp_path):
    random = np.random.default_rng(0)
    ids, labels = random.integers(11, size=(8, 5)), random.normal(size=(8, 5, WIDTH))
    initial = random.uniform(-0.5, 0.5, (12, WIDTH)).astype(np.float32)
    write_jsonl(tmp_path / "train.jsonl", {"id": ids.ravel(), "y": labels.reshape(-1, WIDTH)})
    batches = list(zip(ids, labels, strict=True))
    # A job of embedding tables alone has no variable for `exclude_from_weight_decay` to match.
    optimizers = deepcopy(WITH_OPTIONS)
    for optimizer in optimizers.values():
        for method in optimizer.keys() & METHODS:
            optimizer[method].pop("exclude_from_weight_decay", None)
    # The first group that matches has the variable, though a later one matches too.
    groups = [{"match": "exact_.*", "sparse_updates": "exact"} | optimizers["adam"]]
    fits = {}
    for name, optimizer in optimizers.items():
        lazy, exact = (
            fit_table(initial, batches, optimizer, PENALTY, way) for way in (True, False)
        )
        assert distance(lazy[1], exact[1]) > 1e-3, name
        groups.append({"match": f"(whole|split|exact)_{name}/.*"} | optimizer)
        fits |= {f"whole_{name}": lazy, f"split_{name}": lazy}
        if name == "adam":
            fits["exact_adam"] = exact
    want = {f"{table}/embeddings": trained for table, (_, trained) in fits.items()}
    weights = write_safetensors(tmp_path / "initial.safetensors", dict.fromkeys(want, initial))
    options = {"input_dim": 12, "output_dim": WIDTH, "embeddings_regularizer": PENALTY}
    job = make_job(
        {"id": ID, "y": NUMBER},
        [layer("embedding", table, "id", **options) for table in fits],
        [loss("mse", table) for table in fits],
        model={"weights": weights},
        optimizer={"sgd": {}, "sparse_updates": "lazy", "groups": groups},
        train={"batch_size": 5},
        layout=split({"split_.*": BY_ROWS}),
    )

    result = run(job, "--mesh", "model=2")

    assert_close(result.weights, want)
    assert_close(result.losses, sum(losses for losses, _ in fits.values()))
    for table in fits.keys() - {"exact_adam"}:
        untouched = result.weights[f"{table}/embeddings"][11]
        np.testing.assert_array_equal(untouched, initial[11], "a row that no batch touches")
