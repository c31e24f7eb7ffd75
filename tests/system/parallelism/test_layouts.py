"""The layout never changes the maths: every mesh is compared with one rank."""

import numpy as np
import pytest

from comparisons import assert_same_training
from harness import MESHES
from inputs import write_jsonl
from jobs import BY_ROWS, ID, NUMBER, layer, loss, make_job, split


@pytest.fixture
def job(tmp_path):
    """Shuffled rows, dropout, drawn weights and every kind of variable. Nothing divides evenly."""
    random = np.random.default_rng(0)
    for name, rows in (("train.jsonl", 103), ("eval.jsonl", 29)):
        indices = [np.unique(random.integers(61, size=random.integers(5))) for _ in range(rows)]
        columns = {
            "user": random.integers(53, size=rows),
            "kind": random.integers(3, size=rows),
            "tags": [{"indices": i, "values": random.normal(size=len(i))} for i in indices],
            "x": random.normal(size=(rows, 3)),
            "y": random.normal(size=rows),
        }
        write_jsonl(tmp_path / name, columns)
    penalty = {"l2": 0.01}
    layers = [
        layer(
            "embedding", "users", "user", input_dim=53, output_dim=7, embeddings_regularizer=penalty
        ),
        layer("embedding", "kinds", "kind", output_dim=1),
        layer("dense", "tagged", "tags", units=5, kernel_regularizer=penalty),
        layer("concatenate", "joined", "users", "kinds", "tagged", "x"),
        layer("dense", "hidden", units=9, activation="tanh", kernel_regularizer=penalty),
        layer("dropout", "dropped", rate=0.3),
        layer("dense", "score", units=1),
    ]
    return make_job(
        {"user": ID, "kind": ID, "tags": {"sparse": {"size": 61}}, "x": NUMBER, "y": NUMBER},
        layers,
        [loss("mse", "score", metrics=["rmse"])],
        data={"eval": "eval.jsonl", "shuffle": True},
        seed=7,
        optimizer={"sgd": {"learning_rate": 0.1, "momentum": 0.5}},
        train={"batch_size": 25, "epochs": 2},
        layout=split({"users/embeddings|tagged/kernel": BY_ROWS}),
    )


def shapes(result, variable):
    return [shape for _, shape in result.shards(variable)]


@pytest.mark.parametrize("updates", ["exact", "lazy"])
def test_meshes_agree_with_one_rank(run, job, updates):
    job["optimizer"]["sparse_updates"] = updates

    alone, *spread = (run(job, "--mesh", mesh) for mesh in MESHES)

    assert len(alone.losses) == 10
    for result in spread:
        assert_same_training(result, alone)
        assert shapes(result, "kinds/embeddings") == [(3, 1)] * len(result.rows_by_rank)
    assert shapes(spread[-1], "users/embeddings") == [(27, 7), (26, 7)] * 2


def test_any_dimension_can_be_split_over_any_axes(run, job):
    alone = run(job)
    layouts = [
        (
            ["unsharded", "model"],
            [((0, 0), (53, 4)), ((0, 4), (53, 3))] * 2,
        ),
        (
            ["data", "model"],
            [((0, 0), (27, 4)), ((0, 4), (27, 3)), ((27, 0), (26, 4)), ((27, 4), (26, 3))],
        ),
        (
            ["data+model", "unsharded"],
            [((0, 0), (14, 7)), ((14, 0), (13, 7)), ((27, 0), (13, 7)), ((40, 0), (13, 7))],
        ),
    ]
    for dims, user_shards in layouts:
        # This leaves some ranks with none of the three kinds, or of the one column of "score".
        job["layout"] = split({".*/(embeddings|kernel)": dims, ".*/bias": dims[:1]})

        result = run(job, "--mesh", "data=2,model=2")

        assert_same_training(result, alone)
        assert result.shards("users/embeddings") == user_shards
        assert result.uses["users/embeddings"] == result.uses["tagged/kernel"] == "ROUTE"
        assert result.uses["hidden/kernel"] == "GATHER"


def test_more_ranks_than_rows_of_a_table_or_a_batch(run, job):
    job["train"] = {"batch_size": 2, "steps": 12}
    job["layout"] = split({".*/embeddings|tagged/kernel": BY_ROWS})

    result = run(job, "--mesh", "model=4")

    assert_same_training(result, run(job))
    assert result.rows_by_rank == [12, 12, 0, 0]
    assert shapes(result, "kinds/embeddings") == [(1, 1), (1, 1), (1, 1), (0, 1)]


def test_model_of_several_blocks_and_buckets(run, job):
    *start, score = job["model"]["layers"]
    wide = [layer("dense", f"wide_{i}", units=1400, activation="tanh") for i in range(6)]
    # The sum takes a value across the edges of blocks.
    job["model"]["layers"] = [*start, *wide, layer("add", "skip", "wide_0", "wide_5"), score]
    job["optimizer"] = {"sgd": {"learning_rate": 0.02, "momentum": 0.5}}
    job["train"] = {"batch_size": 25, "steps": 4}
    job["layout"] = split({"wide_3/kernel": BY_ROWS, "wide_.*/kernel": []})

    result = run(job, "--mesh", "model=2")

    assert_same_training(result, run(job))
    plan = result.status["plan"]
    replicas = [name for name, use in result.uses.items() if use == "REPLICA"]
    replica_bytes = sum(result.weights[name].nbytes for name in replicas)
    assert replica_bytes > max(25e6, int(plan["bucket_bytes"]))
    assert plan["block_starts"]


def test_the_seed_decides_every_byte(run, job):
    first, again = (run(job, "--mesh", "data=2,model=2") for _ in range(2))
    other = run(job, "--set", "seed=8")

    assert again.model_path.read_bytes() == first.model_path.read_bytes()
    assert (again.losses, again.evals) == (first.losses, first.evals)
    for name, weight in first.weights.items():
        assert not np.allclose(other.weights[name], weight, atol=1e-3), name


def test_each_epoch_sees_every_row_once_in_a_new_order(run, tmp_path):
    # The model says 0 and row i has the label 2^i, so a batch's loss lists its rows in base 4.
    rows, sizes = 11, [3, 3, 3, 2]
    write_jsonl(tmp_path / "train.jsonl", {"y": [2**row for row in range(rows)]})
    job = make_job(
        {"y": NUMBER},
        [layer("dense", "zero", "y", units=1, kernel_initializer="zeros")],
        [loss("mse", "zero")],
        data={"shuffle": True},
        optimizer={"sgd": {"learning_rate": 0}},
        train={"batch_size": 3, "epochs": 3},
    )

    def order_of(losses):
        sums = [round(mean * size) for mean, size in zip(losses, sizes, strict=True)]
        return tuple(
            row for total in sums for row in range(rows) for _ in range(total >> 2 * row & 3)
        )

    orders = []
    for result in (run(job, "--ranks", 2), run(job, "--set", "seed=1")):
        assert [step["epoch"] for step in result.steps] == [1] * 4 + [2] * 4 + [3] * 4
        orders += [order_of(losses) for losses in np.reshape(result.losses, (3, 4))]

    in_file_order = tuple(range(rows))
    assert all(tuple(sorted(order)) == in_file_order for order in orders)
    assert len({in_file_order, *orders}) == 7
