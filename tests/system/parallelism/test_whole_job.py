"""Counts, norms, statistics and decisions are those of the whole job, never of one rank."""

import math

import numpy as np
import pytest

from comparisons import assert_close, assert_same_training
from inputs import write_jsonl, write_safetensors
from jobs import BY_COLUMNS, BY_ROWS, ID, NUMBER, layer, loss, make_job, split

EXACT = 1e-6


def zero_kernel(name, source):
    return layer("dense", name, source, units=1, use_bias=False, kernel_initializer="zeros")


def zero_table(name, source, **options):
    return layer("embedding", name, source, output_dim=1, embeddings_initializer="zeros", **options)


@pytest.mark.parametrize("options", [("--ranks", 2), ("--set", "train.micro_batch_size=1")])
def test_every_real_token_counts_the_same(run, tmp_path, options):
    write_jsonl(tmp_path / "train.jsonl", {"ids": [[1], [2, 2, 2]], "y": [[6], [2, 2, 2]]})
    job = make_job(
        {"ids": ID, "y": NUMBER},
        [zero_table("guess", "ids", mask_zero=True)],
        [loss("mae", "guess", metrics=["mae"])],
        data={"eval": "train.jsonl"},
    )

    result = run(job, *options)

    assert_close(result.losses, [3], EXACT)
    assert_close(result.weights["guess/embeddings"], [[0], [0.025], [0.075]], EXACT)
    error = (6 - 0.025 + 3 * (2 - 0.075)) / 4
    assert_close(result.evaluation, {"loss": error, "mae": error}, EXACT)


@pytest.mark.parametrize("clipping", [{"clipnorm": 1}, {"global_clipnorm": 2}], ids=str)
def test_clipping_sees_each_element_once(run, tmp_path, clipping):
    # Four variables each have the gradient [3, 4], so their joint norm is twice that of one.
    sparse = {"indices": [0, 1], "values": [3, 4]}
    write_jsonl(tmp_path / "train.jsonl", {"kernel": [[3, 4]] * 4, "table": [sparse] * 4})
    features = {"kernel": NUMBER, "table": {"sparse": {}}}
    layers = [zero_kernel(f"{how}_{kind}", kind) for how in ("whole", "split") for kind in features]
    job = make_job(
        features,
        layers,
        [{"output": each["name"]} for each in layers],
        optimizer={"sgd": {"learning_rate": 1}, **clipping},
        layout=split({"split_.*": BY_ROWS}),
    )

    result = run(job, "--mesh", "data=2,model=2")

    assert_close(list(result.weights.values()), [[[-0.6], [-0.8]]] * 4, EXACT)


@pytest.mark.parametrize(
    ("ids", "ranks"),
    [([[1], [2, 3, 4]], 2), ([[1], [2], [3], [4]], 3), ([[1], [2, 3, 4]], 3)],
    ids=["unequal tokens", "unequal rows", "a rank with no rows"],
)
def test_batch_normalization_over_unequal_shares(run, tmp_path, ids, ranks):
    write_jsonl(tmp_path / "train.jsonl", {"ids": ids, "y": [[0] * len(row) for row in ids]})
    values = {"value/embeddings": [[100], [0], [2], [4], [6]]}
    job = make_job(
        {"ids": ID, "y": NUMBER},
        [
            layer("embedding", "value", "ids", output_dim=1, mask_zero=True),
            layer("batch_normalization", "norm", momentum=0, epsilon=1),
        ],
        [loss("mse", "norm")],
        model={"weights": write_safetensors(tmp_path / "values", values), "strict": False},
    )

    result = run(job, "--ranks", ranks)

    assert_close(result.weights["norm/moving_mean"], [3], EXACT)
    assert_close(result.weights["norm/moving_variance"], [5], EXACT)
    assert_close(result.losses, [5 / (5 + 1)], EXACT)


@pytest.mark.parametrize("mesh", ["data=1", "data=2,model=2"])
def test_variable_used_twice_has_one_gradient_and_one_set_of_slots(run, tmp_path, mesh):
    # The two uses give the gradients 1 and 2, so the accumulator is 9 and then 18.
    write_jsonl(tmp_path / "train.jsonl", {"x": [1] * 4, "id": [0] * 4})
    job = make_job(
        {"x": NUMBER, "id": ID},
        [
            zero_kernel("w", "x"),
            zero_table("t", "id"),
            {"name": "w_again", "inputs": ["x"], "reuse": "w"},
            {"name": "t_again", "inputs": ["id"], "reuse": "t"},
            layer("add", "first", "w", "t"),
            layer("add", "second", "w_again", "t_again"),
        ],
        [{"output": "first"}, {"output": "second", "weight": 2}],
        optimizer={"adagrad": {"learning_rate": 0.1, "initial_accumulator_value": 0}},
        train={"steps": 2},
        layout=split({".*": BY_ROWS}),
    )

    result = run(job, "--mesh", mesh)

    want = [[-0.1 - 0.1 * 3 / math.sqrt(18)]]
    assert_close(result.weights, {"w/kernel": want, "t/embeddings": want}, EXACT)


def test_variables_that_get_no_gradient_on_some_ranks(run, tmp_path):
    # Rank 1 has only padding, rank 2 has no row, and only rank 0 holds the ids that are looked up.
    write_jsonl(tmp_path / "train.jsonl", {"ids": [[1, 2], [0, 0]], "y": [[1, -1], [5, 5]]})
    job = make_job(
        {"ids": ID, "y": NUMBER},
        [
            layer("embedding", "table", "ids", input_dim=9, output_dim=3, mask_zero=True),
            layer("dense", "unused", units=3, kernel_initializer="ones"),
            layer("dense", "hidden", "table", units=4, activation="tanh"),
            layer("dense", "score", units=1),
        ],
        [loss("mse", "score")],
        optimizer={"sgd": {"learning_rate": 0.1, "momentum": 0.9}},
        train={"steps": 3},
        layout=split({"table/embeddings|(unused|hidden)/kernel": BY_ROWS}),
    )

    result = run(job, "--mesh", "model=3")

    assert result.rows_by_rank == [3, 3, 0]
    assert_same_training(result, run(job))
    assert result.losses[-1] < result.losses[0]
    assert_close(result.weights["unused/kernel"], np.ones((3, 3)), 0)


def test_classes_that_do_not_divide_over_the_ranks(run, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", {"x": [1, 1], "y": [0, 4]})
    job = make_job(
        {"x": NUMBER, "y": ID},
        [layer("dense", "classes", "x", units=5, activation="softmax", kernel_initializer="zeros")],
        [loss("sparse_categorical_crossentropy", "classes")],
        layout=split({"classes/kernel": BY_COLUMNS}),
    )

    result = run(job, "--mesh", "model=2")

    assert result.shards("classes/kernel") == [((0, 0), (1, 3)), ((0, 3), (1, 2))]
    assert_close(result.losses, [math.log(5)], EXACT)
    step = [0.03, -0.02, -0.02, -0.02, 0.03]
    assert_close(result.weights, {"classes/kernel": [step], "classes/bias": step}, EXACT)


@pytest.fixture
def climb(tmp_path):
    """A job whose one weight starts at 0 and rises by the learning rate in each step."""
    write_jsonl(tmp_path / "train.jsonl", {"x": [1] * 4, "y": [100] * 4})
    # The first row is best at w = 1, the second at 5, and the two together at 3.
    write_jsonl(tmp_path / "eval.jsonl", {"x": [1, 1], "y": [1, 5]})
    return make_job(
        {"x": NUMBER, "y": NUMBER},
        [zero_kernel("w", "x")],
        [loss("mae", "w", metrics=["rmse"])],
        data={"eval": "eval.jsonl"},
        optimizer={"sgd": {"learning_rate": 1}},
        train={"steps": 9},
    )


def assert_evaluated_at(result, weights):
    want = [math.hypot(w - 3, 2) for w in weights]
    assert_close([each["rmse"] for each in result.evals], want, EXACT)


def test_schedule_counts_the_steps_of_the_job(run, climb):
    pieces = {"boundaries": [1, 3], "values": [4, 2, 1]}
    climb["optimizer"]["schedule"] = {"piecewise_constant_decay": pieces}
    climb["train"] = {"steps": 6, "micro_batch_size": 1}

    result = run(climb, "--ranks", 3)

    assert_evaluated_at(result, [4, 8, 10, 12, 13, 14])


@pytest.mark.parametrize(
    ("stopping", "steps", "weights"),
    [
        ({"patience": 2}, 5, [1, 2, 3, 4, 5]),
        ({"patience": 2, "restore_best": True}, 5, [1, 2, 3, 4, 5, 3]),
        ({"patience": 1, "min_delta": 0.5, "restore_best": True}, 3, [1, 2, 3, 2]),
    ],
    ids=["last", "best", "min_delta"],
)
def test_early_stopping_is_one_decision(run, climb, stopping, steps, weights):
    climb["train"]["early_stopping"] = {"monitor": "rmse", **stopping}
    climb["layout"] = split({"w/kernel": BY_ROWS})

    result = run(climb, "--mesh", "model=2")

    assert result.rows_by_rank == [2 * steps] * 2
    assert_evaluated_at(result, weights)
    assert_close(result.weights["w/kernel"], [weights[-1:]], EXACT)


def test_patience_counts_evaluations_every_few_steps(run, climb):
    climb["eval"] = {"every_steps": 3}
    climb["train"] = {"steps": 20, "early_stopping": {"monitor": "rmse", "patience": 2}}

    result = run(climb)

    assert [record["step"] for record in result.records if "eval" in record] == [3, 6, 9]
    assert_evaluated_at(result, [3, 6, 9])
