"""`micro_batch_size` changes no result, and is refused where it would."""

import numpy as np
import pytest

from comparisons import assert_same_training
from harness import assert_mentions
from inputs import write_jsonl
from jobs import BY_COLUMNS, BY_ROWS, ID, NUMBER, layer, loss, make_job, split


@pytest.fixture
def job(tmp_path):
    """Has masks, dropout, weights, penalties and clipping, which all depend on the whole batch."""
    random = np.random.default_rng(0)
    lengths = random.integers(1, 7, size=24)
    columns = {
        "ids": [random.integers(1, 11, size=length) for length in lengths],
        "y": [random.integers(5, size=length) for length in lengths],
        "weight": random.uniform(0.5, 2, size=len(lengths)),
    }
    write_jsonl(tmp_path / "train.jsonl", columns)
    penalties = {"kernel_regularizer": "l2", "activity_regularizer": "l2"}
    layers = [
        layer("embedding", "table", "ids", output_dim=6, mask_zero=True),
        layer("lstm", "rnn", units=5, dropout=0.2, return_sequences=True),
        layer("dropout", "dropped", rate=0.3),
        layer("dense", "hidden", units=7, activation="tanh", **penalties),
        layer("dense", "tag", units=5, activation="softmax"),
    ]
    options = {"sample_weight": "weight", "metrics": ["accuracy"]}
    return make_job(
        {"ids": ID, "y": ID, "weight": NUMBER},
        layers,
        [loss("sparse_categorical_crossentropy", "tag", **options)],
        data={"eval": "train.jsonl", "shuffle": True},
        optimizer={"sgd": {"learning_rate": 0.5, "momentum": 0.5}, "global_clipnorm": 0.2},
        train={"batch_size": 11, "epochs": 2},
        layout=split({"table/embeddings|rnn/kernel": BY_ROWS, "tag/kernel": BY_COLUMNS}),
    )


def test_results_are_those_of_whole_batches(run, job):
    whole = run(job)

    # On three ranks the shares are 4, 4 and 3 rows, so one rank has a micro-batch with none.
    for mesh, rows in (("data=1", 4), ("model=3", 3), ("data=2,model=2", 1)):
        result = run(job, "--mesh", mesh, "--set", f"train.micro_batch_size={rows}")

        assert int(result.status["plan"]["micro_batch_rows"]) == rows
        assert_same_training(result, whole)


def test_batch_normalization_is_refused_unless_frozen(run, job):
    norm = layer("batch_normalization", "norm")
    job["model"]["layers"].insert(2, norm)
    job["train"]["micro_batch_size"] = 4

    assert_mentions(run.refused(job), "micro_batch_size", '"norm"')

    norm["trainable"] = False
    assert_same_training(run(job), run(job, "--set", "train.micro_batch_size=null"))
