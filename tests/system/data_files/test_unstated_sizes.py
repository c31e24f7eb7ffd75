"""Sizes and statistics come from the training rows, so an evaluation file never changes them."""

import numpy as np
import pytest

from comparisons import assert_close
from harness import assert_mentions
from inputs import write_jsonl, write_safetensors
from jobs import BY_ROWS, ID, layer, loss, make_job, reuse, split


def vectors(*rows):
    return [{"indices": indices, "values": [1] * len(indices)} for indices in rows]


TRAIN = {"a": [0, 2], "b": [3, 1], "list": [[1], [0, 1]], "x": vectors([0], [1, 2])}
EVAL = {"a": [9, 3], "b": [1, 4], "list": [[1, 7, 0], [0]], "x": vectors([2, 8], [5])}


def sized_job(**data):
    glorot = {"output_dim": 1, "embeddings_initializer": "glorot_uniform"}
    return make_job(
        {"a": ID, "b": ID, "list": ID, "x": {"sparse": {}}},
        [
            layer("embedding", "shared", "a", **glorot),
            reuse("shared", "again", "b"),
            layer("embedding", "items", "list", **glorot),
            layer("position_embedding", "places", "items"),
            layer("add", "both", "items", "places"),
            layer("global_average_pooling1d", "mean"),
            layer("dense", "wide", "x", units=1, use_bias=False),
            layer("add", "sum", "shared", "again", "mean", "wide"),
        ],
        [{"output": "sum"}],
        data=data,
        layout=split({"shared/embeddings": BY_ROWS}),
        eval={"batch_size": 1},
    )


def by_hand(weights):
    """The outputs for EVAL, if all that lies beyond a table is zero."""
    shared, items, places, wide = (
        np.pad(weights[name][:, 0], (0, 10))
        for name in ("shared/embeddings", "items/embeddings", "places/embeddings", "wide/kernel")
    )
    return [
        shared[a] + shared[b] + np.mean(items[ids] + places[: len(ids)]) + wide[x["indices"]].sum()
        for a, b, ids, x in zip(*EVAL.values(), strict=True)
    ]


@pytest.mark.parametrize("mesh", ["data=1", "model=2"])
def test_larger_indices_in_evaluation_are_unseen_and_counted(run, tmp_path, mesh):
    write_jsonl(tmp_path / "train.jsonl", TRAIN)
    write_jsonl(tmp_path / "eval.jsonl", EVAL)

    alone = run(sized_job(), "--mesh", mesh)
    result = run(sized_job(eval="eval.jsonl"), "--mesh", mesh)
    applied = run.cli("eval", result.directory, "--data=eval.jsonl")
    predicted = run.predict(result, "--data=eval.jsonl", "--mesh", mesh)

    assert result.losses == alone.losses
    assert_close(result.weights, alone.weights, 0)
    assert result.weights["shared/embeddings"].shape == (4, 1)
    assert_close(result.evaluation["loss"], np.mean(by_hand(result.weights)))
    assert_close([row["sum"] for row in predicted], by_hand(result.weights))
    for messages in (result.stderr, applied.stderr):
        assert_mentions(messages, '1 id of "a"', '1 id of "b"', '1 id of "list"', "eval.jsonl:2")
        assert_mentions(messages, '2 values of "x"', "1 row", "2 positions")


def test_a_job_can_be_sized_by_its_evaluation(run, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", TRAIN)
    write_jsonl(tmp_path / "eval.jsonl", EVAL | {"b": [1, 9]})

    result = run(sized_job(eval="eval.jsonl", size_by_evaluation=True))

    rows = {name.partition("/")[0]: len(table) for name, table in result.weights.items()}
    assert rows == {"shared": 10, "items": 8, "places": 3, "wide": 9}
    # Weights of those sizes still load.
    job = sized_job(eval="eval.jsonl") | {"optimizer": {"sgd": {"learning_rate": 0}}}
    job["model"]["weights"] = write_safetensors(tmp_path / "w.safetensors", result.weights)
    assert_close(run(job).evaluation, result.evaluation)


def test_weights_size_a_table_and_a_stated_size_still_refuses(run, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", {"a": [0, 1]})
    write_jsonl(tmp_path / "eval.jsonl", {"a": [3, 4]})
    weights = write_safetensors(tmp_path / "w.safetensors", {"t/embeddings": [[1], [2], [3], [8]]})
    job = make_job(
        {"a": ID},
        [layer("embedding", "t", "a", output_dim=1)],
        [{"output": "t"}],
        data={"eval": "eval.jsonl"},
        model={"weights": weights, "strict": False},
    )

    assert_close(run(job).evaluation["loss"], (8 + 0) / 2)
    job["model"]["layers"].insert(0, layer("embedding", "u", "a", input_dim=4, output_dim=1))
    assert_mentions(run.refused(job), "eval.jsonl:2", '"u/embeddings"', "id 4")


@pytest.mark.parametrize("ranks", [1, 2])
def test_lists_of_one_length_in_training_keep_the_statistics_of_each_position(run, tmp_path, ranks):
    write_jsonl(tmp_path / "train.jsonl", {"y": [[0, 10], [2, 30]], "x": [[0, 0]] * 2})
    write_jsonl(tmp_path / "eval.jsonl", {"y": [[3, 40, 50], [5]], "x": [[0] * 3, [0]]})
    job = make_job(
        {"x": ID, "y": {"number": {"scale": "standard"}}},
        [layer("embedding", "steps", "x", output_dim=1, embeddings_initializer="ones")],
        [loss("mae", "steps", metrics="mae")],
        data={"eval": "eval.jsonl"},
        eval={"batch_size": 1},
        optimizer={"sgd": {"learning_rate": 0}},
    )

    result = run(job, "--ranks", ranks)

    assert_close(result.losses, [1])
    assert_close(result.evaluation["mae"], np.mean([3 - 2, 40 - 30, 50 - 30, 5 - 2]))
    rows = run.predict(result, "--data=eval.jsonl")
    assert [row["steps"] for row in rows] == [[2, 30, 30], [2]]
