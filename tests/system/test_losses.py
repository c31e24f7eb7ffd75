"""Losses and metrics against Keras."""

import numpy as np
import pytest

from harness import assert_close, write_jsonl
from jobs import ID, NUMBER, constant, layer, loss, make_job
from keras_reference import assert_trains_like_keras

ROWS, STEPS, CLASSES = 56, 3, 5
BINARY, SPARSE = "binary_crossentropy", "sparse_categorical_crossentropy"
# For each output: its input, units and activation, then its label and the options of its loss.
HEADS = {
    "mse": {
        "scalar": ("x", 1, "linear", "real", {"metrics": ["rmse", "mae"]}),
        "vector": ("x", 2, "tanh", "reals", {"metrics": ["mae", "rmse"], "weight": 0.3}),
        "weighted": ("x", 2, "linear", "reals", {"metrics": ["rmse"], "sample_weight": "w"}),
    },
    BINARY: {
        "sigmoid": ("x", 1, "sigmoid", "bit", {"metrics": ["accuracy", "rmse", "mae"]}),
        "logits": ("x", 1, "linear", "bit", {"metrics": ["accuracy"], "from_logits": True}),
        "probabilities": ("x", 1, "hard_sigmoid", "bit", {"metrics": ["accuracy"]}),
        "signs": ("x", 1, "sigmoid", "sign", {"metrics": ["accuracy"], "weight": 2}),
        "soft_labels": ("x", 1, "sigmoid", "share", {}),
        "weighted": ("x", 2, "sigmoid", "bits", {"metrics": ["accuracy"], "sample_weight": "w"}),
    },
    SPARSE: {
        "softmax": ("x", CLASSES, "softmax", "class", {"metrics": ["accuracy"]}),
        "logits": ("x", CLASSES, "linear", "class", {"metrics": ["accuracy"], "from_logits": True}),
        "unnormalised": ("x", CLASSES, "softplus", "class", {"metrics": ["accuracy"]}),
        "number_labels": ("x", CLASSES, "softmax", "class_as_number", {"weight": 0.5}),
        "weighted": (
            "x",
            CLASSES,
            "softmax",
            "class",
            {"metrics": ["accuracy"], "sample_weight": "w"},
        ),
        "each_step": ("steps", CLASSES, "softmax", "classes", {"metrics": ["accuracy"]}),
        "weighted_rows": ("steps", CLASSES, "softmax", "classes", {"sample_weight": "w"}),
        "weighted_steps": ("steps", CLASSES, "softmax", "classes", {"sample_weight": "step_w"}),
    },
}


@pytest.mark.parametrize("kind", HEADS)
def test_loss_and_its_metrics(run, kind):
    random = np.random.default_rng(0)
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
        "class_as_number": random.integers(CLASSES, size=ROWS),
    }
    ids = {
        "class": random.integers(CLASSES, size=ROWS),
        "classes": random.integers(CLASSES, size=(ROWS, STEPS)),
    }
    layers, losses = [], []
    for name, (source, units, activation, label, options) in HEADS[kind].items():
        layers.append(layer("dense", name, source, units=units, activation=activation))
        losses.append(loss(kind, name, label, **options))
    features = dict.fromkeys(numbers, NUMBER) | dict.fromkeys(ids, ID)
    job = make_job(features, layers, losses, train={"batch_size": 16, "epochs": 2})

    assert_trains_like_keras(run, job, numbers | ids, "--ranks", 2)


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
    losses = [loss(BINARY, "sigmoid"), loss(SPARSE, "softmax"), loss(BINARY, "clipped")]

    result = run(make_job(dict.fromkeys(["x", "pair", "y"], NUMBER), layers, losses))

    assert_close(result.losses, [50 + 100 - np.log(1e-7)])
    want = {"sigmoid/kernel": [[-49.9]], "shift/kernel": [[-0.1, 0.1]], "clipped/kernel": [[0]]}
    assert_close(result.weights, want)
