"""A job whose scores are known, with one positive in 500, and the exact AUC of those scores."""

import numpy as np

from inputs import write_safetensors
from jobs import NUMBER, layer, loss, make_job


def exact_auc(scores, labels):
    negatives = np.sort(scores[labels == 0])
    below = sum(np.searchsorted(negatives, scores[labels == 1], side) for side in ("left", "right"))
    return below.mean() / 2 / len(negatives)


def rare_positives_job(folder, rows, width, center=-7):
    """Returns the job and its right `auc`. Its metric `even` has Keras's 200 thresholds."""
    random = np.random.default_rng(0)
    y = (random.random((rows, width)) < 0.002).astype(np.float32)
    x = (random.normal(size=y.shape) + y + center).astype(np.float32)
    x[::7] = x[::7].round()
    np.savez(folder / "rows.npz", x=x, y=y)
    identity = {"out/kernel": np.eye(width), "out/bias": [0] * width}
    metrics = ["auc", {"auc": {"num_thresholds": 200}, "name": "even"}]
    job = make_job(
        {"x": NUMBER, "y": NUMBER},
        [layer("dense", "out", "x", units=width, activation="sigmoid")],
        [loss("binary_crossentropy", "out", metrics=metrics)],
        data={"train": "rows.npz", "eval": "rows.npz"},
        model={"weights": write_safetensors(folder / "first.safetensors", identity)},
        optimizer={"sgd": {"learning_rate": 1e-12}},
        train={"steps": 1},
        eval={"batch_size": 500},
    )
    return job, exact_auc(x, y)
