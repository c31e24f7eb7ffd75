"""`gradmesh run` guards its folder, on a disk or in a bucket, and outlives its own output."""

import fcntl
import json
import os
import re
import signal
from contextlib import contextmanager

import pytest

from harness import wait_for
from jobs import endless_job, line_job
from outputs import Output
from recovery import Injector, checkpoint_steps

LOCK = ".gradmesh-lock"
SHARDED = "--set=checkpoint.model_shard_bytes=1"
EAGER = "--set=checkpoint.every_steps=50"


def start_training(run, folder, *options, **settings):
    output = Output(folder / "out")
    process = run.start(endless_job(folder), "--out", output.directory, *options, **settings)
    wait_for(lambda: process.returncode is not None or output.steps, "the first step")
    assert process.returncode is None, process.stderr
    return process, output


@contextmanager
def pipe_without_reader():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:  # noqa: PTH123
        yield pipe


def test_a_run_locks_a_file_and_stops_when_that_is_taken_over(run, tmp_path):
    process, output = start_training(run, tmp_path)
    lock = output.directory / LOCK

    # This is the only kind of lock that another NFS host sees.
    with lock.open("r+b") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    second = run.cli("run", run.sandbox.job_file(line_job(tmp_path, 1)), "--out", "out", expect=2)
    assert "in use by another run" in second.stderr

    lock.write_text("a run on a host without locks")
    assert process.wait() == 1
    assert "taken over" in process.stderr.splitlines()[-1]
    assert not (output.directory / "status.json").exists()
    assert lock.read_text() == "a run on a host without locks"


def test_a_run_waits_for_its_folder_and_can_be_interrupted(run, sandbox, tmp_path):
    injector = Injector(sandbox)
    injector.hold_save(100)
    process, output = start_training(run, tmp_path, EAGER, "--set=checkpoint.on_best=false")

    with injector.between_saves(output, committed=50, ranks=1):
        away = output.directory.rename(tmp_path / "away")
    process.wait_for_log("is not available.*the run waits for it")
    assert process.stop(signal.SIGINT) == 1

    assert "goes on from step" in process.stderr
    assert not output.directory.exists()
    away.rename(output.directory)
    step = checkpoint_steps(output)[-1]
    result = run(line_job(tmp_path, step + 3, "endless"), "--resume", out=output.directory)
    assert f"going on from the checkpoint of step {step:,}" in result.stderr
    assert [each["step"] for each in result.steps] == list(range(1, step + 4))
    assert not (output.directory / LOCK).exists()


def test_foreign_weights_are_kept_and_a_runs_own_shards_are_replaced(run, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    for name in ("model-00001-of-00002.safetensors", "model.safetensors.index.json"):
        (out / name).write_text("theirs")
        assert name in run.refused(line_job(tmp_path, 1), out=out)
        assert name in run.refused(line_job(tmp_path, 1), "--resume", out=out)
        assert [path.read_text() for path in out.iterdir()] == ["theirs"]
        (out / name).unlink()

    assert "model.safetensors.index.json" in run(line_job(tmp_path, 1), SHARDED, out=out).stdout
    for name in ("model-00001-of-00009.safetensors", "model.safetensors"):
        (out / name).write_text("theirs")
        assert name in run.refused(line_job(tmp_path, 2), "--resume", out=out)
        theirs = (out / name).rename(tmp_path / name)
    assert "already has" in run.cli("export", out, "--out", theirs.parent, expect=2).stderr

    run(line_job(tmp_path, 2), "--resume", out=out)
    assert [path.name for path in out.glob("*.safetensors*")] == ["model.safetensors"]


def test_a_killed_run_in_a_bucket_is_resumed(run, sandbox, bucket, tmp_path):
    bucket.write("theirs/model-00001-of-00002.safetensors", b"theirs")
    assert "already has" in run.refused(line_job(tmp_path, 1), out=bucket / "theirs")
    assert len(bucket.keys()) == 1
    process = run.start(endless_job(tmp_path), "--out", bucket / "run/", EAGER)

    def saved_steps():
        found = re.findall(r"step-(\d+)/manifest.json", " ".join(bucket.keys("run")))
        return sorted(map(int, found))

    wait_for(lambda: process.returncode is not None or saved_steps(), "a checkpoint")
    assert process.stop(signal.SIGKILL) == -signal.SIGKILL, process.stderr
    sandbox.assert_no_process_left()
    assert f"run/{LOCK}" in bucket.keys("run")

    steps = saved_steps()[-1] + 3
    resumed = run(line_job(tmp_path, steps, "endless"), "--resume", out=bucket / "run")

    assert bucket / "run/model.safetensors" in resumed.stdout
    got = Output(bucket.download("run", tmp_path / "got"))
    assert [each["step"] for each in got.steps] == list(range(1, steps + 1))
    assert not (got.directory / LOCK).exists()
    assert not list(tmp_path.glob("s3:*"))


def test_a_failure_leaves_its_logs_in_the_bucket(run, bucket, tmp_path):
    job = line_job(tmp_path, 1000) | {"optimizer": {"sgd": {"learning_rate": 1e9}}}

    run(job, out=bucket / "run", expect=1)

    assert b" failed: " in bucket.read("run/job.log")
    assert json.loads(bucket.read("run/status.json"))["state"] == "FAILED"
    assert b"failed: " in bucket.read("run/attempts/2/rank-0.log")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
def test_a_run_whose_reader_has_gone_trains_on_and_saves(run, tmp_path, stop):
    with pipe_without_reader() as pipe:
        options = ["--json"] * (stop == signal.SIGHUP)
        process, output = start_training(run, tmp_path, *options, stdout=pipe, stderr=pipe)
    # Each evaluation is printed.
    wait_for(lambda: process.returncode is not None or len(output.evals) > 2, "evaluations")
    seen = len(output.steps)

    os.killpg(process.pid, stop)

    assert process.wait() == 1
    assert checkpoint_steps(output)[-1] >= seen


def test_a_run_succeeds_and_predict_ends_quietly_without_a_reader(run, sandbox, tmp_path):
    job = sandbox.job_file(line_job(tmp_path, 101))
    without_errors = ["sh", "-c", 'exec "$@" 2>&-', "sh"]
    with pipe_without_reader() as pipe:
        run.cli("run", job, "--out", "out", stdout=pipe, shell=without_errors)
        predict = run.cli(
            "predict", "out", "--input", "x=1", stdout=pipe, expect=128 + signal.SIGPIPE
        )

    assert predict.stderr == ""
    assert not list(sandbox.temporary.iterdir())
    assert Output(tmp_path / "out").status["state"] == "SUCCEEDED"
