"""Keras's metrics and weighted metrics keep their names and their values."""

import numpy as np
import pytest

import gradmesh
from comparisons import assert_close
from keras_originals import keras, layers, losses, metrics, optimizers
from keras_training import untraced  # noqa: F401
from python_client import home  # noqa: F401

ROWS = 22


@pytest.mark.usefixtures("home", "untraced")
@pytest.mark.filterwarnings("error:.*not run beside Keras")
def test_everyday_metrics_have_keras_s_names_and_values(sandbox):
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    x = keras.Input((5,), name="x")
    heads = {
        "price": (2, None),
        "tags": (3, "sigmoid"),
        "kind": (4, "softmax"),
        "rank": (4, None),
        "sold": (1, None),
    }
    outputs = {name: layers.Dense(*head, name=name)(x) for name, head in heads.items()}
    model = keras.Model(x, outputs)
    model.compile(
        optimizers.SGD(0.0),
        {
            "price": "mse",
            "tags": "binary_crossentropy",
            "kind": "categorical_crossentropy",
            "rank": losses.SparseCategoricalCrossentropy(from_logits=True),
            "sold": losses.BinaryCrossentropy(from_logits=True),
        },
        metrics={
            "price": ["mse", "mae", "mape", "msle", "cosine_similarity", metrics.R2Score()],
            "tags": [
                # With several units, Keras takes "accuracy" to be the categorical one.
                "accuracy",
                metrics.BinaryAccuracy(threshold=0.7),
                metrics.F1Score("macro", threshold=0.5),
                metrics.F1Score("micro"),
                metrics.BinaryCrossentropy(label_smoothing=0.2),
            ],
            "kind": [metrics.F1Score(), "categorical_crossentropy", metrics.MeanSquaredError()],
            "rank": [metrics.SparseCategoricalCrossentropy(from_logits=True)],
            "sold": [
                metrics.BinaryAccuracy(threshold=0.3),
                metrics.BinaryCrossentropy(from_logits=True),
            ],
        },
        weighted_metrics={
            "price": ["mae", metrics.RootMeanSquaredError(), metrics.R2Score()],
            "tags": [metrics.AUC(name="auc"), metrics.Precision(name="precision")],
            "kind": ["accuracy", metrics.FBetaScore("weighted", beta=2.0)],
            "rank": ["accuracy", metrics.SparseTopKCategoricalAccuracy(2)],
            "sold": [metrics.AUC(from_logits=True, name="auc")],
        },
    )
    labels = {
        "price": random.uniform(0.5, 2, (ROWS, 2)),
        "tags": random.integers(2, size=(ROWS, 3)).astype(float),
        "kind": np.eye(4)[random.integers(3, size=ROWS)],
        "rank": random.integers(4, size=ROWS),
        "sold": random.integers(2, size=(ROWS, 1)).astype(float),
    }
    table = {"x": random.normal(size=(ROWS, 5)), "w": random.choice([0, 0.5, 1, 3], ROWS), **labels}

    with pytest.warns(UserWarning, match="a value for each class; the job reports their mean"):
        job = gradmesh.from_keras(
            model,
            data={"train": table, "eval": table},
            losses=[{"sample_weight": "w"}] * len(heads),
            train={"batch_size": 10},
        )

    want = model.evaluate(
        table["x"], labels, ROWS, verbose=0, sample_weight=table["w"], return_dict=True
    )
    want = {
        name: np.mean(keras.ops.convert_to_numpy(value))
        for name, value in want.items()
        if not name.endswith("_loss")
    }
    assert {"price_weighted_mae", "tags_f1_score_1"} <= want.keys()
    for mesh in ("data=1", "data=2,model=2"):
        result = gradmesh.run(job, out=sandbox.new_path("out"), progress=False, mesh=mesh)
        assert_close(result.evaluation, want)
