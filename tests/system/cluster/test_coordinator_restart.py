"""The coordinator is killed while jobs run."""

import os
import signal

import pytest

from comparisons import assert_close
from harness import assert_mentions, wait_for
from jobs import line_job
from recovery import (
    Injector,
    Training,
    assert_attempts_start_from_the_newest_commit,
    assert_same_bits,
    checkpoint_steps,
    sturdy_job,
)


def submit_and_await_a_step(cluster, job):
    job_id = cluster.submit(job, "--ranks", 2, "--set", "checkpoint.every_steps=100")
    cluster.wait_for_step(job_id)
    return job_id


def test_restarted_coordinator_keeps_its_jobs(cluster, sandbox, tmp_path):
    steps = 1000
    injector = Injector(sandbox)
    # A slow save holds the job in mid-training until the test has stopped one of its ranks.
    injector.arm("fsync", "sleep 5", "--rank 0", "step-000000300/rank-0")
    cluster.start(workers=2, slots=1)
    finished = cluster.submit(line_job(tmp_path, 1, "finished"), "--wait")
    before = cluster.status(finished)
    running = submit_and_await_a_step(cluster, line_job(tmp_path, steps, "running"))
    injector.await_strike("fsync")
    # Holding a rank still keeps the job from ending before the coordinator does.
    ranks = sandbox.rank_pids()
    os.kill(ranks[1], signal.SIGSTOP)
    queued = cluster.submit(line_job(tmp_path, 1, "queued"))
    assert cluster.status(queued)["state"] == "QUEUED"
    attempts = sorted(cluster.output(running).directory.glob("attempts/*"))

    assert cluster.coordinator.stop(signal.SIGKILL) == -signal.SIGKILL
    assert len(cluster.output(running).steps) < steps
    os.kill(ranks[1], signal.SIGCONT)
    cluster.start_coordinator()

    cluster.wait_for_state(running, "SUCCEEDED")
    cluster.wait_for_state(queued, "SUCCEEDED")
    assert cluster.status(finished) == before
    output = cluster.output(running)
    assert [step["step"] for step in output.steps] == list(range(1, steps + 1))
    assert len(output.evals) == steps // 100
    assert_close(output.weights, {"line/kernel": [[2]], "line/bias": [1]})
    assert sorted(output.directory.glob("attempts/*")) == attempts, "it was started twice"
    assert cluster.submit(line_job(tmp_path, 1)) > queued


def kill_coordinator_while_training(cluster, job):
    training = Training(cluster.start(), job).await_checkpoint()
    held = training.signal_rank(1, signal.SIGSTOP)
    cluster.coordinator.stop(signal.SIGKILL)
    os.kill(held, signal.SIGCONT)
    return training


def drafts_of(training):
    files = training.output.directory.glob("attempts/2/checkpoints/*/rank-1.safetensors")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in files)


def test_a_job_that_ends_while_it_is_down(cluster, tmp_path):
    job = sturdy_job(tmp_path, 2000)
    training = kill_coordinator_while_training(cluster, job)

    wait_for(lambda: not cluster.sandbox.rank_pids(), "the ranks to end")
    wait_for(lambda: len(drafts_of(training)) <= 3, "only the two newest drafts and the best")
    assert drafts_of(training)[-2:] == [1900, 2000]
    assert not training.output.model_path.exists()
    cluster.start_coordinator()

    assert cluster.wait_for_state(training.id, "SUCCEEDED").get("restarts", 0) == 0
    assert checkpoint_steps(training.output)[-2:] == [1900, 2000]
    assert_same_bits(training.output, cluster.output(cluster.submit(job, "--wait")))


def test_a_job_that_loses_a_rank_while_it_is_down(cluster, tmp_path):
    training = kill_coordinator_while_training(cluster, sturdy_job(tmp_path))
    committed = checkpoint_steps(training.output)[-1]
    wait_for(lambda: max(drafts_of(training), default=0) > committed + 300, "more drafts")

    training.signal_rank(1)
    wait_for(lambda: not cluster.sandbox.rank_pids(), "the ranks to end")
    cluster.start_coordinator()

    assert_mentions(training.await_restart(), "died")
    assert assert_attempts_start_from_the_newest_commit(training.output)[-1] > committed + 100
    training.assert_ends_as_if_undisturbed()


@pytest.mark.parametrize(
    ("call", "place"),
    [
        ("pwrite", "300.in-transit/manifest.json"),
        ("rename", "step-000000300$"),
        ("rename", "program.gmp$"),
        ("rename", "status.json$"),
    ],
)
def test_a_kill_within_a_commit_or_a_publication(cluster, sandbox, tmp_path, call, place):
    injector = Injector(sandbox)
    injector.arm(call, "kill", "gradmesh-coordinator", place)
    job = sturdy_job(tmp_path, 400, checkpoint={"keep": 9})
    training = Training(cluster.start(), job)

    assert cluster.coordinator.wait() == -signal.SIGKILL
    cluster.start_coordinator()

    assert cluster.wait_for_state(training.id, "SUCCEEDED").get("restarts", 0) == 0
    assert {300, 400} <= set(checkpoint_steps(training.output))
    assert training.output.status["state"] == "SUCCEEDED"
    cluster.cli("checkpoints", training.id)
    assert_same_bits(training.output, cluster.output(cluster.submit(job, "--wait")))
