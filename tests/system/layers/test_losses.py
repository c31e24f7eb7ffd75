"""Compares losses and metrics with Keras."""

import numpy as np
import pytest

from comparisons import assert_close
from inputs import write_jsonl
from jobs import BY_COLUMNS, ID, NUMBER, constant, layer, loss, make_job, split
from keras_reference import ROWS, SPLIT, assert_trains_like_keras

STEPS, CLASSES = 3, 7
BINARY, SPARSE = "binary_crossentropy", "sparse_categorical_crossentropy"
CATEGORICAL = "categorical_crossentropy"
ACCURACY = {"metrics": ["accuracy"]}
LOGITS = {"from_logits": True}
PROBABILITIES = {"from_logits": False}
WEIGHTED = {"sample_weight": "w"}
RANKING = {
    "metrics": [
        *("accuracy", "precision", "recall"),
        {"auc": {"num_thresholds": 200}},
        {"name": "coarse_auc", "auc": {"num_thresholds": 7}},
        {"name": "pr_auc", "auc": {"curve": "PR", "num_thresholds": 200}},
        {"name": "eager_precision", "precision": {"thresholds": 0.3}},
        {"name": "eager_recall", "recall": {"thresholds": 0.3}},
    ]
}
CHOOSING = {
    "metrics": [
        *("accuracy", "top_k_accuracy", "perplexity"),
        {"name": "top_2", "top_k_accuracy": {"k": 2}},
    ]
}
BY_CLASS = {"class_weight": {0: 0.25, 1: 3}}


def smoothed(kind):
    return {"loss": {kind: {"label_smoothing": 0.2}}}


def reductions(source, units, activation, label, *weights):
    """Returns a head for each reduction, without sample weights and with each of `weights`."""
    return {
        f"{source}_{reduction}_{weight}": (
            *(source, units, activation, label),
            {"reduction": reduction, "weight": 0.05 if reduction == "sum" else 1}
            | ({"sample_weight": weight} if weight else {}),
        )
        for reduction in ("sum_over_batch_size", "mean", "sum", "mean_with_sample_weight")
        for weight in (None, *weights)
    }


# Each output has its input, units and activation, then its label and the options of its loss.
HEADS = {
    "mse": {
        "scalar": ("x", 1, "linear", "real", {"metrics": ["rmse", "mae"]}),
        "vector": ("x", 2, "tanh", "reals", {"metrics": ["mae", "rmse"], "weight": 0.3}),
        "weighted": ("x", 2, "linear", "reals", {"metrics": ["rmse"]} | WEIGHTED),
        "masked": ("tokens", CLASSES, "linear", "one_hots", {"metrics": ["rmse", "mae"]}),
        "absolute": ("x", 1, "linear", "real", {"loss": "mae"}),
        "absolute_vector": ("x", 2, "linear", "reals", {"loss": "mae"} | WEIGHTED),
        "huber": ("x", 2, "linear", "reals", {"loss": "huber"}),
        "narrow_huber": ("x", 1, "linear", "real", {"loss": {"huber": {"delta": 0.4}}} | WEIGHTED),
        **reductions("x", 2, "linear", "reals", "w"),
    },
    BINARY: {
        "sigmoid": ("x", 1, "sigmoid", "bit", {"metrics": ["accuracy", "rmse", "mae"]}),
        "logits": ("x", 1, "linear", "bit", RANKING | LOGITS),
        "probabilities": ("x", 1, "hard_sigmoid", "bit", ACCURACY),
        "signs": ("x", 1, "sigmoid", "sign", RANKING | {"weight": 2}),
        "soft_labels": ("x", 1, "sigmoid", "share", {}),
        "weighted": ("x", 2, "sigmoid", "bits", RANKING | WEIGHTED),
        "smoothed": ("x", 2, "sigmoid", "bits", RANKING | smoothed(BINARY)),
        "smoothed_probabilities": ("x", 1, "hard_sigmoid", "bit", smoothed(BINARY)),
        "by_class": ("x", 1, "sigmoid", "bit", ACCURACY | BY_CLASS | smoothed(BINARY)),
        "signs_by_class": ("x", 1, "linear", "sign", BY_CLASS | WEIGHTED | LOGITS),
        "masked": ("tokens", CLASSES, "sigmoid", "one_hots", RANKING),
    },
    CATEGORICAL: {
        "softmax": ("x", CLASSES, "softmax", "one_hot", CHOOSING),
        "logits": ("x", CLASSES, "linear", "one_hot", CHOOSING | LOGITS | WEIGHTED),
        "ranked": ("x", CLASSES, "softmax", "one_hot", RANKING),
        "unnormalised": ("x", CLASSES, "softplus", "one_hot", CHOOSING | PROBABILITIES),
        "soft_labels": ("x", CLASSES, "softmax", "shares", CHOOSING),
        "smoothed": ("x", CLASSES, "softmax", "one_hot", CHOOSING | smoothed(CATEGORICAL)),
        "smoothed_unnormalised": (
            "x",
            CLASSES,
            "softplus",
            "one_hot",
            smoothed(CATEGORICAL) | PROBABILITIES,
        ),
        "by_class": ("x", CLASSES, "softmax", "one_hot", BY_CLASS),
        "each_step": ("steps", CLASSES, "softmax", "one_hots", CHOOSING | WEIGHTED),
        "masked": ("tokens", CLASSES, "softmax", "one_hots", CHOOSING),
    },
    SPARSE: {
        "softmax": ("x", CLASSES, "softmax", "class", CHOOSING),
        "logits": ("x", CLASSES, "linear", "class", CHOOSING | LOGITS),
        "unnormalised": ("x", CLASSES, "softplus", "class", CHOOSING | PROBABILITIES),
        "number_labels": ("x", CLASSES, "softmax", "class_as_number", {"weight": 0.5}),
        "weighted": ("x", CLASSES, "softmax", "class", CHOOSING | WEIGHTED),
        "each_step": ("steps", CLASSES, "softmax", "classes", CHOOSING),
        "masked": ("tokens", CLASSES, "softmax", "classes", CHOOSING),
        "by_class": ("x", CLASSES, "softmax", "class", CHOOSING | BY_CLASS),
        "steps_by_class": ("tokens", CLASSES, "softmax", "classes", BY_CLASS | WEIGHTED),
        "mean_by_class": (
            *("x", CLASSES, "softmax", "class"),
            BY_CLASS | {"reduction": "mean_with_sample_weight"},
        ),
        **reductions("steps", CLASSES, "softmax", "classes", "w", "step_w"),
        **reductions("tokens", CLASSES, "softmax", "classes", "w", "step_w"),
    },
}


@pytest.mark.parametrize(
    ("kind", "mesh"), [*((kind, "data=2") for kind in HEADS), (CATEGORICAL, SPLIT), (SPARSE, SPLIT)]
)
def test_loss_and_its_metrics(run, kind, mesh):
    random = np.random.default_rng(0)
    ids = {
        "class": random.integers(CLASSES, size=ROWS),
        "classes": random.integers(CLASSES, size=(ROWS, STEPS)),
        "words": random.integers(1, 30, (ROWS, STEPS)) * (random.random((ROWS, STEPS)) < 0.7),
    }
    numbers = {
        "x": random.normal(size=(ROWS, 4)),
        "steps": random.normal(size=(ROWS, STEPS, 4)),
        "w": random.choice([0, 0.5, 1, 3], size=ROWS),
        "step_w": random.choice([0, 0.5, 1, 3], size=(ROWS, STEPS)),
        "real": random.normal(size=ROWS),
        "reals": random.normal(size=(ROWS, 2)),
        "bit": random.integers(2, size=ROWS),
        "bits": random.integers(2, size=(ROWS, 2)),
        "sign": random.choice([-1, 1], size=ROWS),
        "share": random.uniform(size=ROWS),
        "shares": random.dirichlet(np.ones(CLASSES), ROWS),
        "class_as_number": random.integers(CLASSES, size=ROWS),
        "one_hot": np.eye(CLASSES)[ids["class"]],
        "one_hots": np.eye(CLASSES)[ids["classes"]],
    }
    layers = [layer("embedding", "tokens", "words", input_dim=30, output_dim=4, mask_zero=True)]
    losses = []
    for name, (source, units, activation, label, options) in HEADS[kind].items():
        layers.append(layer("dense", name, source, units=units, activation=activation))
        losses.append(loss(kind, name, label) | options)
    features = dict.fromkeys(numbers, NUMBER) | dict.fromkeys(ids, ID)
    job = make_job(features, layers, losses, train={"batch_size": 16, "epochs": 2})
    if mesh == SPLIT:
        job["layout"] = split({".*/kernel": BY_COLUMNS, ".*/bias": ["model"]})

    assert_trains_like_keras(run, job, numbers | ids, mesh)


def test_saturated_outputs_keep_their_loss_and_gradient(run, tmp_path):
    # Logits of 50 and -50 round to probabilities of 1 and 0, and the label says the opposite.
    # Where there are no logits, probabilities are clipped to 1e-7.
    write_jsonl(tmp_path / "train.jsonl", {"x": [[1]], "pair": [[50, -50]], "y": [1]})
    unit = {"units": 1, "use_bias": False}
    layers = [
        layer(
            "dense", "sigmoid", "x", **unit, activation="sigmoid", kernel_initializer=constant(-50)
        ),
        layer("dense", "shift", "x", units=2, use_bias=False, kernel_initializer="zeros"),
        layer("add", "logits", "shift", "pair"),
        layer("activation", "softmax", activation="softmax"),
        layer("dense", "clipped", "x", **unit, kernel_initializer="zeros"),
    ]
    losses = [
        loss(BINARY, "sigmoid"),
        loss(SPARSE, "softmax"),
        loss(BINARY, "clipped", **PROBABILITIES),
    ]

    result = run(make_job(dict.fromkeys(["x", "pair", "y"], NUMBER), layers, losses))

    assert_close(result.losses, [50 + 100 - np.log(1e-7)])
    want = {"sigmoid/kernel": [[-49.9]], "shift/kernel": [[-0.1, 0.1]], "clipped/kernel": [[0]]}
    assert_close(result.weights, want)


def test_a_feature_masks_losses_and_metrics(run, tmp_path):
    rows = {"x": [[[1], [9]], [[2], [3]], [[9], [9]]], "real": [[1, 0], [2, 1], [0, 0]]}
    write_jsonl(tmp_path / "train.jsonl", rows | {"y": np.zeros((3, 2, 1))})
    job = make_job(
        {"x": NUMBER, "y": NUMBER, "real": ID},
        [layer("dense", "w", "x", units=1, use_bias=False, kernel_initializer="ones")],
        [loss("mse", "w", mask="real", metrics=["mae"])],
        data={"eval": "train.jsonl"},
    )

    result = run(job, "--ranks", 3)

    assert_close(result.losses, [14 / 3])
    assert_close(result.weights["w/kernel"], [[1 / 15]])
    assert_close(result.evaluation["mae"], 2 / 15)
    job["losses"][0]["mask"] = "x_"
    assert '"x_" is neither a feature' in run.refused(job)
