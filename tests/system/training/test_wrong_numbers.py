"""Tests situations in which other training systems have given wrong numbers with no warning."""

import math

import numpy as np
import pytest

from comparisons import assert_close
from harness import MESHES, assert_mentions
from inputs import write_csv, write_jsonl
from jobs import BY_ROWS, ID, NUMBER, constant, layer, loss, make_job, split

EXACT = 1e-6


def times_one(name, source):
    return layer("dense", name, source, units=1, use_bias=False, kernel_initializer="ones")


@pytest.mark.parametrize("rows_by_rank", [[3], [2, 1], [1, 1, 1, 0]], ids=str)
def test_batch_that_does_not_divide_over_the_ranks(run, tmp_path, rows_by_rank):
    write_jsonl(tmp_path / "train.jsonl", {"x": [1, 2, 3], "y": [0, 0, 0]})
    job = make_job(
        {"x": NUMBER, "y": NUMBER},
        [times_one("w", "x")],
        [loss("mse", "w")],
        train={"batch_size": 3},
    )

    result = run(job, "--ranks", len(rows_by_rank))

    assert result.rows_by_rank == rows_by_rank
    assert_close(result.losses, [14 / 3], EXACT)
    assert_close(result.weights["w/kernel"], [[0.066667]], EXACT)


@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 5), (4, 3)])
def test_evaluation_set_that_does_not_divide(run, tmp_path, ranks, batch_size):
    # Every row has its own error, so one that is dropped or repeated shows in the mean.
    scores = np.array([0.6, 0.7, 0.8, 0.9, 0.95])
    labels = np.array([0, 0, 0, 0, 1])
    write_jsonl(tmp_path / "train.jsonl", {"x": scores, "y": labels})
    job = make_job(
        {"x": NUMBER, "y": NUMBER},
        [times_one("w", "x")],
        [loss("binary_crossentropy", "w", from_logits=False, metrics=["accuracy", "mae"])],
        data={"eval": "train.jsonl"},
        optimizer={"sgd": {"learning_rate": 0}},
        eval={"batch_size": batch_size},
    )

    result = run(job, "--ranks", ranks)

    errors = abs(scores - labels)
    want = {"accuracy": 0.2, "mae": errors.mean(), "loss": -np.log(1 - errors).mean()}
    assert_close(result.evaluation, want, EXACT)


@pytest.mark.parametrize("mesh", MESHES)
def test_penalty_is_added_once_however_many_replicas(run, tmp_path, mesh):
    # The loss has weight 0, so the data gives no gradient. No row looks up id 1.
    write_jsonl(tmp_path / "train.jsonl", {"x": [1, 2, 3, 4], "id": [0, 2, 0, 2]})
    penalty = {"l2": 0.1}
    kernel = {"kernel_initializer": constant(2), "kernel_regularizer": penalty, "use_bias": False}
    table = {"embeddings_initializer": constant(2), "embeddings_regularizer": penalty}
    layers = [
        layer("dense", "whole_kernel", "x", units=2, **kernel),
        layer("dense", "split_kernel", "whole_kernel", units=2, **kernel),
        layer("embedding", "whole_table", "id", output_dim=2, **table),
        layer("embedding", "split_table", "id", output_dim=2, **table),
        layer("add", "sum", "split_kernel", "whole_table", "split_table"),
    ]
    job = make_job(
        {"x": NUMBER, "id": ID},
        layers,
        [{"output": "sum", "weight": 0}],
        data={"eval": "train.jsonl"},
        layout=split({"split_.*": BY_ROWS}),
    )

    result = run(job, "--mesh", mesh)

    elements = 2 + 4 + 6 + 6
    weights = np.concatenate([weight.ravel() for weight in result.weights.values()])
    assert_close(weights, [1.96] * elements, EXACT)
    assert_close(result.losses, [0.1 * 2**2 * elements], EXACT)
    assert_close(result.evaluation, {"loss": 0.1 * 1.96**2 * elements}, EXACT)


@pytest.mark.parametrize(
    "mesh",
    ["data=1", "model=2", "data=2,model=2"],
    ids=["within a batch", "across shards", "across replicas of a shard"],
)
def test_gradients_of_a_repeated_id_are_summed_before_the_update(run, tmp_path, mesh):
    # In a batch of four, a row's gradient is (w - y) / 2, so these give 1 and 2 at first. Id 0
    # takes one step. Id 3 takes a second, whose size shows the accumulator. Id 1 fills the batch.
    ids = [3, 1, 3, 1] * 2 + [0, 1, 0, 1]
    write_jsonl(tmp_path / "train.jsonl", {"id": ids, "y": [-2, 0, -4, 0] * 3})
    tables = ["whole", "split"]
    job = make_job(
        {"id": ID, "y": NUMBER},
        [layer("embedding", t, "id", output_dim=1, embeddings_initializer="zeros") for t in tables],
        [loss("mse", table) for table in tables],
        optimizer={"adagrad": {"learning_rate": 0.1, "initial_accumulator_value": 0}},
        train={"batch_size": 4},
        layout=split({"split/embeddings": BY_ROWS}),
    )

    result = run(job, "--mesh", mesh)

    gradient = 3 - 0.1
    after_two_steps = -0.1 - 0.1 * gradient / math.sqrt(9 + gradient**2)
    want = [[-0.1], [0], [0], [after_two_steps]]
    assert_close(result.weights, {"whole/embeddings": want, "split/embeddings": want}, EXACT)
    assert {shape for _, shape in result.shards("whole/embeddings")} == {(4, 1)}
    split_rows = 2 if "model" in mesh else 4
    assert {shape for _, shape in result.shards("split/embeddings")} == {(split_rows, 1)}


def distinct_rows(matrix):
    return len(np.unique(matrix, axis=0))


def test_dropout_masks_and_initial_weights_are_those_of_one_rank(run, tmp_path):
    # Each data row has its own row of ones in two tables, and a step leaves the dropped elements
    # at 1. So the trained tables are pictures of all masks. The loss on "fixed" has weight 0.
    rows, width, batch_size, rate = 44, 96, 11, 0.25
    write_jsonl(tmp_path / "train.jsonl", {"id": range(rows), "y": np.zeros((rows, width))})
    ones = {"output_dim": width, "embeddings_initializer": "ones"}
    layers = [
        layer("embedding", "first", "id", **ones),
        layer("dropout", "first_dropped", rate=rate),
        layer("embedding", "second", "id", **ones),
        layer("dropout", "second_dropped", rate=rate),
        layer("embedding", "by_rows", "id", output_dim=7),
        layer("embedding", "by_columns", "id", output_dim=7),
        layer("add", "sum", "by_rows", "by_columns"),
        layer("dense", "fixed", units=width, kernel_initializer="he_normal"),
    ]
    job = make_job(
        {"id": ID, "y": NUMBER},
        layers,
        [
            loss("mse", "first_dropped"),
            loss("mse", "second_dropped"),
            loss("mse", "fixed", weight=0),
        ],
        data={"eval": "train.jsonl"},
        optimizer={"sgd": {"learning_rate": 100}},
        train={"batch_size": batch_size},
        layout=split(
            {
                "first/embeddings|by_rows/embeddings": ["data+model", "unsharded"],
                "by_columns/embeddings|fixed/kernel": ["data", "model"],
            }
        ),
    )

    def masks_of(result):
        return (
            np.vstack([result.weights[f"{name}/embeddings"] for name in ("first", "second")]) != 1
        )

    alone, *spread = (run(job, "--mesh", mesh) for mesh in MESHES)

    masks = masks_of(alone)
    assert distinct_rows(masks) == 2 * rows, "two rows, steps or layers share a mask"
    assert masks.mean() == pytest.approx(1 - rate, abs=0.02)
    trained = np.where(masks, 1 - 100 * 2 / (1 - rate) ** 2 / (batch_size * width), 1)
    assert_close(alone.weights["first/embeddings"], trained[:rows])
    assert_close(alone.evaluation, {"loss": 2 * np.mean(trained**2)}, what="without dropout")
    tables = [alone.weights[f"{name}/embeddings"] for name in ("by_rows", "by_columns")]
    assert len(np.unique(tables)) > 0.99 * np.size(tables), "initial values repeat"
    for result in spread:
        np.testing.assert_array_equal(masks_of(result), masks)
        for name in ("by_rows/embeddings", "by_columns/embeddings", "fixed/kernel"):
            np.testing.assert_array_equal(result.weights[name], alone.weights[name], name)


@pytest.mark.parametrize(
    ("file", "value"), [("train.csv", 37), ("train.csv", -1), ("eval.csv", 4000), ("eval.csv", -5)]
)
def test_id_outside_its_table_is_refused(run, tmp_path, file, value):
    for name in ("train.csv", "eval.csv"):
        ids = [0, 36, value if name == file else 5, 1]
        write_csv(tmp_path / name, {"item": ids, "y": [1, 2, 3, 4]})
    job = make_job(
        {"item": ID, "y": NUMBER},
        [layer("embedding", "items", "item", input_dim=37, output_dim=1)],
        [loss("mse", "items")],
        data={"train": "train.csv", "eval": "eval.csv"},
        layout=split({"items/embeddings": BY_ROWS}),
    )

    message = run.refused(job, "--mesh", "model=2")

    assert_mentions(message, f"{file}:4:", '"item"', f"id {value} ", "37 rows", "0 to 36")


@pytest.mark.parametrize(("file", "index"), [("train.jsonl", 50), ("eval.jsonl", -1)])
def test_sparse_index_outside_its_size_is_refused(run, tmp_path, file, index):
    for name in ("train.jsonl", "eval.jsonl"):
        indices = [[0, 49], [3, index if name == file else 4]]
        vectors = [{"indices": pair, "values": [1, 1]} for pair in indices]
        write_jsonl(tmp_path / name, {"x": vectors, "y": [0, 1]})
    job = make_job(
        {"x": {"sparse": {"size": 50}}, "y": NUMBER},
        [times_one("w", "x")],
        [loss("mse", "w")],
        data={"eval": "eval.jsonl"},
    )

    assert_mentions(run.refused(job), f"{file}:2:", f"index {index} ", "size of 50", "0 to 49")
