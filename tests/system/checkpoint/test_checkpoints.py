"""What checkpoints hold, which are kept, and how a job goes on from one."""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest

from comparisons import assert_close
from harness import assert_mentions, wait_for
from inputs import write_jsonl
from jobs import NUMBER, constant, layer, line_job, loss, make_job, split
from outputs import Output
from recovery import (
    Injector,
    Training,
    assert_same_bits,
    checkpoint_folder,
    checkpoint_steps,
    manifest,
    sturdy_job,
    timeless,
    with_steps,
)


def cli(sandbox, *arguments, expect=0):
    process = sandbox.start("gradmesh", *arguments)
    assert process.wait() == expect, process.stderr
    return process


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    logs = {"job.log", "attempts"}
    return {path: path.read_bytes() for path in files if not logs & set(path.parts)}


@pytest.mark.parametrize("device", ["cpu", "double of a gpu"])
def test_a_run_resumed_in_mid_epoch_is_the_longer_run(run, sandbox, tmp_path, device):
    if device != "cpu":
        sandbox.use_gpu_doubles(2)
    job = sturdy_job(tmp_path, 75, checkpoint={"every_steps": 20})

    first = run(with_steps(job, 31))
    assert int(manifest(first, 31)["state"]["position"]["rows"]) > 0
    resumed = run(job, "--resume", out=first.directory)

    straight = run(job)
    assert resumed.rows_by_rank < straight.rows_by_rank
    assert_same_bits(resumed, straight)
    assert checkpoint_steps(resumed) == [40, 60, 75]
    pieces = [piece for file in manifest(resumed, 75)["files"] for piece in file.get("pieces", [])]
    tables = {piece["tensor"] for piece in pieces if "embeddings" in piece["tensor"]}
    assert tables == {f"{kind}/table/embeddings" for kind in ["weights", "slot0", "slot1"]}


@pytest.mark.parametrize(
    "options",
    [
        ["--ranks", 1],
        ["--mesh", "data=3"],
        [
            "--mesh",
            "data=2,model=2",
            "--set",
            "layout.map=[{match: '.*kernel', dims: [data, model]}]",
        ],
    ],
)
def test_any_mesh_goes_on_from_any_other(run, tmp_path, options):
    job = sturdy_job(tmp_path, 60)
    first = run(with_steps(job, 20))

    run(with_steps(job, 40), "--resume", *options, out=first.directory)
    resumed, straight = run(job, "--resume", out=first.directory), run(job)

    assert_close(resumed.losses, straight.losses)
    assert_close(resumed.weights, straight.weights)


def test_split_slots_and_streaming_when_memory_is_short(run, tmp_path):
    random = np.random.default_rng(0)
    write_jsonl(tmp_path / "train.jsonl", {name: random.normal(size=(6, 701)) for name in "xy"})
    layers = [layer("dense", f"d{i}", f"d{i - 1}" if i else "x", units=701) for i in range(4)]
    job = make_job(
        {"x": NUMBER, "y": NUMBER},
        layers,
        [loss("mse", "d3")],
        optimizer={"sgd": {"learning_rate": 0.01, "momentum": 0.9}},
        train={"batch_size": 3, "steps": 6},
        checkpoint={"every_steps": 1},
        layout=split({".*kernel": ["unsharded", "unsharded"]}),
    )
    roomy = json.loads(run.check(job, "--ranks", 3, "--json").stdout)
    short = f"resources.host_memory={int(roomy['estimate']['ranks'][0]['total']) - 1_000_000}"

    first = run(with_steps(job, 2), "--ranks", 3, "--set", short)
    plan = first.status["plan"]
    run(with_steps(job, 4), "--resume", out=first.directory)
    resumed = run(job, "--resume", "--ranks", 3, "--set", short, out=first.directory)

    assert plan["streams_checkpoints"]
    assert not roomy["plan"]["streams_checkpoints"]
    assert any(variable["split_slots"] for variable in plan["variables"])
    assert_close(resumed.weights, run(job).weights)


def test_another_batch_size_sees_the_same_rows_once_and_in_order(run, tmp_path):
    """With a prediction of 0, the mean error of a batch tells which powers of two it had."""
    write_jsonl(tmp_path / "train.jsonl", {"x": [0.0] * 20, "y": [2.0**row for row in range(20)]})
    job = make_job(
        {"x": NUMBER, "y": NUMBER},
        [layer("dense", "out", "x", units=1, use_bias=False, kernel_initializer=constant(0))],
        [loss("mae", "out")],
        data={"shuffle": True},
        train={"batch_size": 1, "epochs": 2},
    )
    order = run(job).losses
    first = run(job, "--set", "train={batch_size: 2, steps: 3}", "--ranks", 2)

    changes = ["--set", "train.batch_size=4", "--set", "optimizer.sgd.learning_rate=0.5"]
    resumed = run(job, "--resume", "--ranks", 3, *changes, out=first.directory)

    batches = np.split(order, np.cumsum([2, 2, 2, 4, 4, 4, 2, 4, 4, 4, 4]))
    assert resumed.losses == [np.mean(batch) for batch in batches]
    assert [step["epoch"] for step in resumed.steps] == [1] * 7 + [2] * 5


def overfitting_job(folder):
    """Returns a job whose evaluation improves at first, and then gets worse."""
    job = line_job(folder, 40)
    job["data"]["eval"] = write_jsonl(folder / "other.jsonl", {"x": [1, 2], "y": [1.5, 2.5]})
    job["model"]["layers"][0]["dense"]["kernel_initializer"] = constant(0)
    return job | {"optimizer": {"sgd": {"learning_rate": 0.02}}, "eval": {"every_steps": 2}}


def test_early_stopping_and_its_best_weights_outlast_a_resume(run, tmp_path):
    job = overfitting_job(tmp_path)
    job["train"]["early_stopping"] = {"patience": 5, "restore_best": True}
    straight = run(job, "--ranks", 2)
    assert len(straight.steps) < 40

    first = run(with_steps(job, len(straight.steps) - 4), "--ranks", 2)

    assert_same_bits(run(job, "--resume", "--ranks", 2, out=first.directory), straight)


def test_the_last_and_the_best_are_kept_listed_and_exported(run, sandbox, tmp_path):
    job = overfitting_job(tmp_path)

    result = run(
        job | {"checkpoint": {"every_steps": 15, "on_best": True, "keep": 2}}, "--ranks", 2
    )

    evaluations = [record for record in result.records if "eval" in record]
    best = min(evaluations, key=lambda record: record["eval"]["loss"])["step"]
    assert checkpoint_steps(result) == [best, 30, 40]
    assert cli(sandbox, "checkpoints", result.directory).stdout.count("verified") == 3
    assert not list(result.directory.glob("attempts/*/checkpoints"))
    cli(sandbox, "export", result.directory, "--out", "last")
    cli(sandbox, "export", result.directory, "--step", "best", "--out", "best")
    for name in ["model.safetensors", "model.json", "program.gmp", "vocabularies.json"]:
        assert (tmp_path / "last" / name).read_bytes() == (result.directory / name).read_bytes()
    at_best = run(with_steps(job, best), "--ranks", 2).model_path.read_bytes()
    assert Output(tmp_path / "best").model_path.read_bytes() == at_best
    assert (
        "already has" in cli(sandbox, "export", result.directory, "--out", "best", expect=2).stderr
    )


def test_another_job_is_refused_with_the_difference(run, tmp_path):
    differences = {
        "model.layers.hidden.dense.units=17": "units: 16 -> 17",
        "seed=5": "seed: 0 -> 5",
        "optimizer.adam.beta_1=0.5": "beta_1: 0.9 -> 0.5",
        "data.train=other.jsonl": "other.jsonl has other contents than",
        "train.steps=3": "beyond the end",
    }
    job = sturdy_job(tmp_path, 5)
    rows = (tmp_path / "pairs.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "other.jsonl").write_text("".join(reversed(rows)))
    first = run(job)
    before = contents(first.directory)

    for setting, difference in differences.items():
        message = run.refused(job, "--resume", "--set", setting, out=first.directory)

        assert_mentions(message, "cannot resume", "step 5", difference)
        assert contents(first.directory) == before


def test_data_may_move_and_a_finished_run_is_not_trained_again(run, tmp_path):
    job = sturdy_job(tmp_path, 5)
    first = run(job)
    records, model = timeless(first.records), first.model_path.read_bytes()
    moved = (tmp_path / "pairs.jsonl").rename(tmp_path / "moved.jsonl")
    job["data"] |= {"train": moved, "eval": moved}

    again = run(job, "--resume", out=first.directory)

    assert again.rows_by_rank == [0, 0]
    assert (timeless(again.records), again.model_path.read_bytes()) == (records, model)


def test_a_model_without_a_checkpoint_is_not_overwritten(run, tmp_path):
    job = line_job(tmp_path, 3) | {"checkpoint": {"enabled": False}}
    first = run(job)

    assert checkpoint_steps(first) == []
    assert "no whole checkpoint" in run.refused(job, "--resume", out=first.directory)


def test_a_later_version_is_refused_by_name(run, sandbox, tmp_path):
    first = run(line_job(tmp_path, 3))
    path = checkpoint_folder(first, 3) / "manifest.json"
    path.write_text(path.read_text().replace('\n  "version": 3', '\n  "version": 8'))

    refusal = run.refused(line_job(tmp_path, 9), "--resume", out=first.directory)

    assert "checkpoint has version 8" in refusal
    assert "version 8" in cli(sandbox, "checkpoints", first.directory, expect=2).stderr
    assert checkpoint_steps(first) == [3]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def test_a_damaged_checkpoint_is_passed_over_with_a_warning(run, sandbox, tmp_path):
    job = sturdy_job(tmp_path, 40, checkpoint={"every_steps": 10})
    first, straight = run(with_steps(job, 30)), run(job)

    for name, damage in [
        ("rank-1.safetensors", flip_a_bit),
        ("rank-1.safetensors", lambda path: os.truncate(path, path.stat().st_size - 1)),
        ("rank-0.safetensors", os.unlink),
        ("manifest.json", flip_a_bit),
    ]:
        copy = Output(shutil.copytree(first.directory, sandbox.new_path("copy")))
        damage(checkpoint_folder(copy, 30) / name)

        listing = cli(sandbox, "checkpoints", copy.directory, expect=1).stdout
        resumed = run(job, "--resume", out=copy.directory)

        assert re.search(rf"^30 .*damaged: .*{name}", listing, re.MULTILINE)
        assert_mentions(resumed.stderr, "warning", "step 30 is damaged", "from step 20", name)
        assert_same_bits(resumed, straight)


def test_a_save_in_the_background_holds_one_step(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    injector.arm("pwrite", "sleep 2", "--rank 1", "rank-1.safetensors")
    job = sturdy_job(tmp_path, checkpoint={"every_steps": 1000, "keep": 100})
    training = Training(cluster.start(), job)

    injector.await_strike("pwrite")
    wait_for(lambda: training.step > 1000, "a step during the save")
    assert checkpoint_steps(training.output) == []
    training.await_checkpoint()

    cluster.cancel(training.id)
    cluster.cli("export", training.id, "--step", 1000, "--out", "exported")
    straight = cluster.output(cluster.submit(with_steps(job, 1000), "--wait"))
    assert Output(tmp_path / "exported").model_path.read_bytes() == straight.model_path.read_bytes()


def test_checkpoints_by_time_on_request_and_on_pause(cluster, tmp_path):
    cluster.start()
    timed = Training(cluster, sturdy_job(tmp_path) | {"checkpoint": {"every_seconds": 0.2}})
    wait_for(lambda: len(timed.status.get("checkpoints", [])) == 3, "three checkpoints")
    assert "has not ended" in cluster.cli("submit", "--resume", timed.id, expect=1).stderr
    cluster.cancel(timed.id)

    training = Training(cluster, sturdy_job(tmp_path) | {"checkpoint": {"on_best": False}})
    training.await_ranks(2)
    assert checkpoint_steps(training.output) == []
    printed = cluster.cli("checkpoint", training.id).stdout
    assert str(checkpoint_folder(training.output, *checkpoint_steps(training.output))) in printed
    cluster.cli("pause", training.id)
    assert checkpoint_steps(training.output)[-1] == len(training.output.steps)
    cluster.assert_only_daemons_left()
    cluster.cli("resume", training.id)
    training.await_ranks(2)
    training.assert_ends_as_if_undisturbed()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_run_goes_on_after_it_was_ended(run, sandbox, tmp_path, ending):
    job, output = sturdy_job(tmp_path), Output(tmp_path / "out")
    process = run.start(job, "--out", output.directory)
    wait_for(lambda: checkpoint_steps(output), "a checkpoint")

    if ending == signal.SIGKILL:
        tree = sandbox.processes()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in tree:
                os.kill(pid, number)
    assert process.stop(ending) == (-ending if ending == signal.SIGKILL else 1)

    newest = checkpoint_steps(output)[-1]
    if ending != signal.SIGKILL:
        assert len(output.steps) == newest
        assert f"--resume, the same command goes on from step {newest}" in process.stderr
    job = with_steps(job, newest + 30)
    resumed = run(job, "--resume", out=output.directory)
    assert sum(resumed.rows_by_rank) <= 30 * 24
    assert_same_bits(resumed, run(job))


def test_weights_that_are_not_finite_are_never_committed(run, tmp_path):
    job = line_job(tmp_path, 9) | {"checkpoint": {"every_steps": 1}}
    job["optimizer"]["schedule"] = {
        "piecewise_constant_decay": {"boundaries": [2], "values": [0.1, 3e38]}
    }

    result = run(job, "--ranks", 2, expect=1)

    assert "not finite" in result.stderr
    assert checkpoint_steps(result)[-1] == 3
    assert result.status.get("restarts", 0) == 0
