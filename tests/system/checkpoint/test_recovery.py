"""Processes are killed and frozen, disks fill up and exchanges hang, and the job comes through."""

import errno
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from comparisons import assert_close
from harness import GRADMESH, assert_mentions, wait_for
from jobs import line_job
from recovery import (
    QUICK_TO_NOTICE,
    Injector,
    Training,
    assert_same_bits,
    checkpoint_steps,
    history,
    sturdy_job,
    with_steps,
)


def is_alive(pid):
    return Path(f"/proc/{pid}/exe").exists()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("blow", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "frozen")])
def test_a_killed_or_frozen_rank(cluster, tmp_path, rank, blow, cause):
    job = sturdy_job(tmp_path, recovery=QUICK_TO_NOTICE)
    training = Training(cluster.start(), job).await_checkpoint()
    worker = training.status["workers"][rank]

    pid = training.signal_rank(rank, blow)

    assert_mentions(training.await_restart(), f"rank {rank}", worker, cause)
    assert not is_alive(pid)
    training.assert_ends_as_if_undisturbed()


# The worker of rank 0 has also launched the other rank.
@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_worker(cluster, tmp_path, rank):
    cluster.start(workers=3, options=["--worker-timeout", 1000])
    training = Training(cluster, sturdy_job(tmp_path)).await_checkpoint()
    victim = training.status["workers"][rank]

    cluster.workers[victim].stop(signal.SIGKILL)

    assert victim in training.await_restart()
    assert victim not in training.status["workers"]
    wait_for(lambda: victim not in cluster.listed_workers(), "the worker to be dropped")
    training.assert_ends_as_if_undisturbed()
    cluster.assert_only_daemons_left()


def test_a_frozen_host_that_wakes_up_is_fenced(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    # A slow save holds the job in mid-training until the host is frozen.
    injector.arm("fsync", "sleep 8", "--rank 0", "step-000000200/rank-0")
    cluster.start(workers=0, options=["--worker-timeout", 3]).add_worker("sleeper", slots=2)
    job = sturdy_job(tmp_path, 500, checkpoint={"keep": 100})
    training = Training(cluster, job).await_checkpoint()
    injector.await_strike("fsync")
    sleepers = sandbox.processes().keys() - {cluster.coordinator.pid}
    for pid in sleepers:
        os.kill(pid, signal.SIGSTOP)
    cluster.add_worker("heir", slots=2)

    assert_mentions(training.await_warning("has failed"), "sleeper", "frozen or cut off")
    assert cluster.wait_for_state(training.id, "SUCCEEDED")["restarts"] >= 1
    published = [path for path in training.output.directory.rglob("*") if path.is_file()]
    before = {path: path.read_bytes() for path in published if "attempts" not in path.parts}
    # The ranks wake before their worker, so that they write a stale model before it ends them.
    for pid in sleepers - {cluster.workers["sleeper"].pid}:
        os.kill(pid, signal.SIGCONT)
    wait_for((training.output.directory / "attempts/2/model.safetensors").exists, "a stale model")
    os.kill(cluster.workers["sleeper"].pid, signal.SIGCONT)

    cluster.assert_only_daemons_left()
    wait_for(
        lambda: cluster.listed_workers().get("sleeper", {}).get("free_slots") == 2, "its return"
    )
    assert {path: path.read_bytes() for path in before} == before
    assert_same_bits(training.output, cluster.output(cluster.submit(job, "--wait")))


def test_a_stopped_worker_lets_its_job_save_first(cluster, tmp_path):
    training = Training(
        cluster.start(workers=3), sturdy_job(tmp_path) | {"checkpoint": {"on_best": False}}
    )
    training.await_ranks(2)
    leaver = training.status["workers"][1]

    assert cluster.workers[leaver].stop() == 0

    wait_for(lambda: leaver not in training.status["workers"], "the job to move")
    assert training.status.get("restarts", 0) == 0
    assert f"resumed at step {checkpoint_steps(training.output)[0]} " in history(training.output)
    training.await_ranks(2)
    training.assert_ends_as_if_undisturbed()


def test_a_launcher_that_freezes_before_any_rank_has_started(cluster, sandbox, tmp_path):
    mpirun = tmp_path / "mpirun"
    mpirun.write_text("#!/bin/sh\nkill -STOP $$\n")
    mpirun.chmod(0o755)
    cluster.start(workers=0).add_worker("one", slots=2, options=["--mpirun", mpirun])

    job_id = cluster.submit(sturdy_job(tmp_path, recovery={"hang_timeout": 2, "max_retries": 0}))

    assert_mentions(cluster.wait_for_state(job_id, "FAILED")["reason"], "one", "launcher", "frozen")
    cluster.assert_only_daemons_left()


def test_data_that_has_gone_from_the_cache_is_prepared_again(cluster, tmp_path):
    training = Training(cluster.start(), sturdy_job(tmp_path)).await_checkpoint()
    shutil.rmtree(cluster.storage / "cache")

    training.signal_rank(0)

    training.await_restart()
    assert training.status["restarts"] == 1
    training.assert_ends_as_if_undisturbed()


def test_a_deadlock(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    training = Training(cluster.start(), sturdy_job(tmp_path, recovery=QUICK_TO_NOTICE))
    training.await_checkpoint()

    injector.arm("MPI_Isend", "drop", "--attempt 2 --rank 1")

    assert_mentions(training.await_restart(), "waited for each other", "rank 0 of", "for rank 1 of")
    assert injector.struck("MPI_Isend")
    injector.disarm("MPI_Isend")
    training.assert_ends_as_if_undisturbed()


@pytest.mark.parametrize(("call", "phase"), [("backward", "training"), ("fsync", "saving")])
def test_a_very_slow_step_or_disk_is_no_hang(cluster, sandbox, tmp_path, call, phase):
    injector = Injector(sandbox)
    job = sturdy_job(tmp_path, recovery={"hang_timeout": 2}, eval={"every_steps": 10**9})
    # Training waits for a slow save only at the next one, which must come soon on any machine.
    job["checkpoint"]["every_steps"] = 20
    training = Training(cluster.start(), job).await_checkpoint()

    injector.arm(call, "sleep 11", "--rank 1")

    injector.await_strike(call)
    # A slow start on a busy machine may have had a warning of its own.
    assert_mentions(training.await_warning(f"is {phase} after"), "may only be slow", "rank 1")
    training.await_steps()
    assert training.status.get("restarts", 0) == 0


def test_training_leaves_a_stalled_write_behind(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    injector.arm("fsync", "hang", "--rank 1", "step-000000200/rank-1")
    training = Training(cluster.start(), sturdy_job(tmp_path, checkpoint={"keep": 100}))

    assert_mentions(training.await_warning("postponed"), "rank 1", "does not respond")
    wait_for(lambda: training.step > 500, "training to pass two more saves")
    assert checkpoint_steps(training.output) == [100]
    injector.disarm("fsync")

    wait_for(lambda: checkpoint_steps(training.output)[-1] > 500, "the postponed checkpoint")
    assert checkpoint_steps(training.output)[:2] == [100, 200]
    assert training.status.get("restarts", 0) == 0
    training.assert_ends_as_if_undisturbed()


def test_the_default_interval_follows_the_slowest_ranks_write(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    injector.arm("fsync", "sleep 1", "--rank 1", "/checkpoints/")
    job = sturdy_job(tmp_path) | {"checkpoint": {"on_best": False}}
    training = Training(cluster.start(), job)
    training.await_ranks(2)

    cluster.cli("checkpoint", training.id)

    assert injector.struck("fsync")
    log = training.output.directory / "attempts/2/rank-0.log"
    chosen = wait_for(lambda: re.search(r"next is due in (\d+) s", log.read_text()), "an interval")
    assert "the first checkpoint is due in 30 s" in log.read_text()
    assert 99 <= int(chosen[1]) <= 120
    cluster.cancel(training.id)


def test_a_step_fails_at_the_jobs_own_timeout(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    job = sturdy_job(tmp_path, recovery={"step_timeout": 3}, eval={"every_steps": 10**9})
    training = Training(cluster.start(), job).await_checkpoint()

    injector.arm("backward", "sleep 1000", "--rank 1")

    assert_mentions(training.await_restart(), "step_timeout", "rank 1 of")


def test_retries_end_when_the_job_gets_nowhere(run, sandbox, tmp_path):
    Injector(sandbox).arm("pwrite", f"fail {errno.ENOSPC}", "gradmesh-rank", "model.safetensors")
    job = line_job(tmp_path, 5) | {"recovery": {"max_retries": 2, "save_timeout": 0}}

    result = run(job, expect=1)

    assert_mentions(result.stderr, "the model is not saved", "No space left", "failure 3 in a row")
    assert result.status["state"] == "FAILED"
    assert not result.model_path.exists()
    assert checkpoint_steps(result) == [5]


def test_the_model_waits_for_room_on_the_disk(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    injector.arm("pwrite", f"fail {errno.ENOSPC}", "gradmesh-rank", "model.safetensors")
    training = Training(cluster.start(), sturdy_job(tmp_path, 10))

    training.await_warning("cannot save the model")
    assert training.status["state"] == "RUNNING"
    injector.disarm("pwrite")

    assert cluster.wait_for_state(training.id, "SUCCEEDED").get("restarts", 0) == 0


@pytest.mark.parametrize(
    ("process", "error", "warning"),
    [
        ("--rank 1", errno.ENOSPC, "could not save the checkpoint"),
        ("gradmesh-coordinator", errno.ENOSPC, "metrics and checkpoints have to wait"),
        ("gradmesh", errno.EROFS, "have to wait"),
    ],
)
def test_training_goes_on_while_the_disk_refuses(
    cluster, sandbox, tmp_path, process, error, warning
):
    injector = Injector(sandbox)
    job = sturdy_job(tmp_path, checkpoint={"every_steps": 20, "keep": 1})
    training = Training(cluster.start(), job).await_checkpoint()
    ranks = sandbox.rank_pids()

    injector.arm("pwrite", f"fail {error}", process, "/jobs/")

    assert os.strerror(error) in training.await_warning(warning)
    strikes = len(injector.struck("pwrite"))
    wait_for(lambda: len(injector.struck("pwrite")) > strikes + 10, "more tries")
    assert "verified" in cluster.cli("checkpoints", training.id).stdout
    kept = checkpoint_steps(training.output)
    injector.disarm("pwrite")
    wait_for(lambda: checkpoint_steps(training.output)[-1:] > kept, "a new checkpoint")
    assert sandbox.rank_pids() == ranks
    training.assert_ends_as_if_undisturbed()


def test_a_crash_in_the_middle_of_a_save(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    injector.arm("fsync", "kill", "--rank 1", "step-000000300/rank-1")
    training = Training(cluster.start(), sturdy_job(tmp_path))

    assert "rank 1" in training.await_restart()

    assert injector.struck("fsync")
    assert "training restarted (restart 1) at step 200 " in history(training.output)
    training.assert_ends_as_if_undisturbed()


def test_an_elastic_job_goes_from_four_ranks_to_three_and_back(cluster, tmp_path):
    job = sturdy_job(
        tmp_path, resources={"ranks": 4, "min_ranks": 2}, checkpoint={"every_steps": 20}
    )
    job["optimizer"] = {"sgd": {"learning_rate": 0.02, "momentum": 0.5}}
    training = Training(cluster.start(workers=4), job)
    training.await_ranks(4)

    cluster.workers["worker-2"].stop(signal.SIGKILL)
    training.await_ranks(3)
    cluster.add_worker("worker-2")
    training.await_ranks(4)

    assert training.status["restarts"] == 1
    assert "saving a checkpoint before stopping: growing to 4 ranks" in history(training.output)
    ended = training.finish()
    calm = with_steps(job, len(ended.steps)) | {"resources": {"ranks": 1}}
    straight = cluster.output(cluster.submit(calm, "--wait"))
    assert_close(ended.losses, straight.losses)
    assert_close(ended.weights, straight.weights)


def test_a_worker_of_another_version_is_refused(cluster, sandbox, tmp_path):
    cluster.start(workers=0)
    version = cluster.cli("--version").stdout.split()[1].encode()
    other = Path(shutil.copy(GRADMESH.with_name("gradmesh-worker"), tmp_path))
    other.write_bytes(other.read_bytes().replace(version, b"9" + version[1:]))

    worker = sandbox.start(other, "--coordinator", cluster.address)

    assert worker.wait() == 1
    assert_mentions(worker.stderr, "refuses this worker", 'version "9.', version.decode())
    assert not cluster.listed_workers()
