"""Updates to an embedding table's untouched rows are deferred, which changes no result."""

import numpy as np
import pytest

from comparisons import assert_same_training
from harness import assert_mentions
from inputs import write_jsonl
from jobs import BY_ROWS, NUMBER, layer, loss, make_job, split

INPUTS, STEPS = 3000, 50


def wide_job(folder, optimizer=None, **sections):
    random = np.random.default_rng(0)
    ids = (INPUTS ** random.random((STEPS * 8, 5))).astype(int)
    bags = [{"indices": row, "values": np.ones(len(row))} for row in ids]
    rows = write_jsonl(folder / "train.jsonl", {"x": bags, "y": ids[:, 0] % 2})
    hidden = {"units": 20, "activation": "tanh", "kernel_regularizer": {"l2": 1e-3}}
    return make_job(
        {"x": {"sparse": {"size": INPUTS}}, "y": NUMBER},
        [layer("dense", "hidden", "x", **hidden), layer("dense", "score", "hidden", units=1)],
        [loss("mse", "score")],
        data={"eval": rows},
        optimizer=optimizer or {"adam": {"learning_rate": 0.003}},
        **{"train": {"batch_size": 8, "steps": STEPS}, "layout": split({"hidden/kernel": BY_ROWS})}
        | sections,
    )


def with_l1(job):
    job["model"]["layers"][0]["dense"]["kernel_regularizer"] = {"l1": 1e-4}
    return job


@pytest.mark.parametrize("mesh", ["model=1", "model=2", "data=2"])
def test_checkpoints_and_evaluations_change_no_bit(run, tmp_path, mesh):
    job = with_l1(wide_job(tmp_path))
    never = run(job | {"checkpoint": {"enabled": False}}, "--mesh", mesh)
    assert len(never.losses) == STEPS
    for sections in [
        {"checkpoint": {"every_steps": 1}},
        {"checkpoint": {"every_steps": 7}, "eval": {"every_steps": 19}},
        # These checkpoints fall at whichever steps the clock picks.
        {"checkpoint": {"every_seconds": 0.003}},
    ]:
        settled = run(job | sections, "--mesh", mesh)
        assert settled.losses == never.losses
        assert settled.evaluation == never.evaluation
        assert settled.model_path.read_bytes() == never.model_path.read_bytes()


def test_it_agrees_with_shards_that_are_too_narrow_to_defer(run, tmp_path):
    job = wide_job(tmp_path, {"adamw": {"learning_rate": 0.003, "weight_decay": 0.1}})
    by_columns = job | {"layout": split({"hidden/kernel": ["unsharded", "model"]})}
    assert_same_training(run(job, "--mesh", "data=2,model=2"), run(by_columns, "--mesh", "model=2"))


def test_a_run_that_diverges_reports_all_steps_before(run, tmp_path):
    job = wide_job(tmp_path, {"sgd": {"learning_rate": 1e4}})
    failed = run(job, expect=1)
    assert 0 < len(failed.losses) < 16
    assert_mentions(failed.stderr, f"the loss is not finite at step {len(failed.losses) + 1};")


def test_skipped_steps_keep_their_places(run, tmp_path):
    train = {"batch_size": 8, "steps": STEPS, "precision": "mixed_float16"}
    job = wide_job(tmp_path, train=train | {"loss_scale": {"dynamic_growth_steps": 3}})
    late, prompt = run(job), run(job | {"eval": {"every_steps": 1}})
    assert any(step.get("skipped") for step in late.steps[5:])
    assert late.losses == prompt.losses
