"""Activation checkpointing (`train.recompute`) changes the memory and nothing else."""

import json

import numpy as np
import pytest

from comparisons import assert_same_training, recorded_answers
from harness import CASE_NAMES, CASES
from inputs import write_jsonl
from jobs import BY_COLUMNS, BY_ROWS, ID, NUMBER, layer, loss, make_job, split


@pytest.mark.parametrize("case", CASE_NAMES)
def test_case_gives_the_recorded_answers(run, case):
    result = run(CASES / case / "job.yaml", "--mesh", "model=2", "--set", "train.recompute=true")

    assert result.status["plan"]["recomputes"]
    assert result.status["plan"]["block_starts"]
    assert_same_training(result, recorded_answers(case))


def deep_job(folder, depth, length, batch_size):
    """Has a sharded embedding table, dropout, batch norm, and FSDP and tensor-parallel kernels."""
    random = np.random.default_rng(0)
    words = random.integers(30, size=(2 * batch_size + 1, length))
    write_jsonl(folder / "train.jsonl", {"words": words, "y": words[..., None] / 30})
    layers = [layer("embedding", "x0", "words", output_dim=8)]
    for i in range(depth):
        layers += [
            layer("dense", f"up{i}", f"x{i}", units=32, activation="gelu"),
            layer("dropout", f"drop{i}", f"up{i}", rate=0.2),
            layer("dense", f"down{i}", f"drop{i}", units=8),
            layer("add", f"sum{i}", f"x{i}", f"down{i}"),
            layer("batch_normalization", f"x{i + 1}", f"sum{i}"),
        ]
    layout = {"x0/embeddings": BY_ROWS, "up0/kernel": BY_COLUMNS, "down0/kernel": BY_ROWS}
    return make_job(
        {"words": ID, "y": NUMBER},
        [*layers, layer("dense", "out", f"x{depth}", units=1)],
        [loss("mse", "out")],
        optimizer={"sgd": {"learning_rate": 0.01}},
        train={"batch_size": batch_size},
        layout=split(layout | {"(up|down).*/kernel": ["data", "model"]}),
    )


@pytest.mark.parametrize(
    ("precision", "gpus"), [("float32", 0), ("mixed_bfloat16", 0), ("mixed_bfloat16", 4)]
)
def test_masks_and_statistics_are_those_of_one_pass(run, sandbox, tmp_path, precision, gpus):
    if gpus:
        sandbox.use_gpu_doubles(gpus)
    job = deep_job(tmp_path, depth=3, length=5, batch_size=6)
    job["train"]["precision"] = precision

    kept, recomputed = (
        run(job, "--mesh", "data=2,model=2", "--set", f"train.recompute={answer}")
        for answer in ("false", "true")
    )

    assert set(recomputed.uses.values()) == {"ROUTE", "TENSOR_PARALLEL", "GATHER", "REPLICA"}
    assert len(recomputed.status["plan"]["block_starts"]) > 3
    assert recomputed.losses == kept.losses
    assert recomputed.model_path.read_bytes() == kept.model_path.read_bytes()


def test_planner_recomputes_only_what_does_not_fit_otherwise(run, tmp_path):
    job = deep_job(tmp_path, depth=24, length=100, batch_size=64)

    def checked(*settings):
        options = [word for setting in settings for word in ("--set", setting)]
        status = json.loads(run.check(job, "--json", *options).stdout)
        return status["plan"]["recomputes"], status["estimate"]["ranks"][0]["activations"]

    recomputes, kept = checked()
    _, narrow = checked("train.precision=mixed_bfloat16")
    tight, recomputed = checked(f"resources.host_memory={kept // 2}")

    assert (recomputes, tight) == (False, True)
    assert recomputed < 0.25 * kept
    assert 0.5 * kept < narrow < 0.75 * kept
