"""Processes of a cluster are killed while a job runs."""

import os
import signal

import pytest

from harness import assert_close, assert_mentions, wait_for
from jobs import endless_job, line_job


def submit_and_await_a_step(cluster, job):
    job_id = cluster.submit(job, "--ranks", 2)
    cluster.wait_for_step(job_id)
    return job_id


def test_restarted_coordinator_keeps_its_jobs(cluster, sandbox, tmp_path):
    steps = 10_000
    cluster.start(workers=2, slots=1)
    finished = cluster.submit(line_job(tmp_path, 1, "finished"), "--wait")
    before = cluster.status(finished)
    running = submit_and_await_a_step(cluster, line_job(tmp_path, steps, "running"))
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


@pytest.mark.parametrize("rank", [0, 1])
def test_killed_rank_is_named_and_its_slots_are_used_again(cluster, sandbox, tmp_path, rank):
    cluster.start(workers=2, slots=1)
    job_id = submit_and_await_a_step(cluster, endless_job(tmp_path))

    os.kill(sandbox.rank_pids()[rank], signal.SIGKILL)

    job = cluster.wait_for_state(job_id, "FAILED")
    assert_mentions(job["failure"]["message"], f"rank {rank}", job["workers"][rank])
    cluster.assert_only_daemons_left()
    cluster.submit(line_job(tmp_path, 1), "--ranks", 2, "--wait")


# The worker of one of the ranks has also launched the other's.
@pytest.mark.parametrize("rank", [0, 1])
def test_killed_worker_is_named_and_leaves_nothing(cluster, tmp_path, rank):
    cluster.start(workers=2, slots=1, options=["--worker-timeout", 5])
    job_id = submit_and_await_a_step(cluster, endless_job(tmp_path))
    victim = cluster.status(job_id)["workers"][rank]

    cluster.workers[victim].stop(signal.SIGKILL)

    assert_mentions(cluster.wait_for_state(job_id, "FAILED")["failure"]["message"], victim)
    cluster.assert_only_daemons_left()
    survivors = cluster.workers.keys() - {victim}
    wait_for(lambda: cluster.listed_workers().keys() == survivors, "the worker to be dropped")
    cluster.submit(line_job(tmp_path, 1), "--wait")
