"""The daemons are stopped together, or lose their output, and no step is lost."""

import errno
import os
import re
import signal

import pytest

from harness import wait_for
from jobs import line_job
from outputs import Output
from recovery import Injector, Training, checkpoint_steps, history, sturdy_job

# The restart must not have to wait for this timeout.
PATIENT = ["--worker-timeout", 3600]


def rarely_saved_job(folder):
    return sturdy_job(folder, checkpoint={"every_steps": 10**8})


def stop_and_restart(
    cluster, training, stopped, options, on_signal=None, on_exit=None, reason="training restarted"
):
    """Stops the coordinator and then the workers in `stopped`, and starts all of them again.

    The two callbacks run once the workers have got their signals, and once they have exited.
    """
    training.await_ranks(2)
    reached = training.step
    cluster.coordinator.stop()
    for name in stopped:
        os.kill(cluster.workers[name].pid, signal.SIGTERM)
    if on_signal:
        on_signal()
    assert [cluster.workers[name].wait() for name in stopped] == [0] * len(stopped)
    if on_exit:
        on_exit()
    cluster.start_coordinator(*options)
    for name in stopped:
        cluster.add_worker(name)
    wait_for(lambda: reason in training.status["reason"], "the restart")
    start = int(re.search(r"at step (\d+)", training.status["reason"])[1])
    assert start >= reached
    return start


def test_a_job_goes_on_from_its_last_step_if_one_worker_stops_with_the_coordinator(
    cluster, tmp_path
):
    training = Training(cluster.start(options=PATIENT), rarely_saved_job(tmp_path))

    start = stop_and_restart(cluster, training, ["worker-0"], PATIENT)

    training.await_steps(10)
    steps = [step["step"] for step in training.output.steps]
    assert steps[: start + 5] == list(range(1, start + 6))
    assert f"checkpoint of step {start}, which its workers had left" in history(training.output)
    assert not list(training.output.directory.glob("attempts/*/.handover*"))
    cluster.cancel(training.id)


def test_a_handover_outlasts_an_outage_and_a_move_of_the_storage(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    injector.arm("rename", f"fail {errno.ESTALE}", "gradmesh-worker", ".handover")
    training = Training(cluster.start(options=PATIENT), rarely_saved_job(tmp_path))

    def end_the_outage():
        injector.await_strike("rename")
        injector.disarm("rename")

    def move():
        cluster.storage = cluster.storage.rename(tmp_path / "moved")

    stop_and_restart(
        cluster, training, list(cluster.workers), PATIENT, end_the_outage, move, "training resumed"
    )
    cluster.cancel(training.id)


def test_a_job_with_no_retry_left_still_gets_its_last_checkpoint(cluster, tmp_path):
    job = rarely_saved_job(tmp_path) | {"recovery": {"max_retries": 0}}
    training = Training(cluster.start(workers=1, slots=2), job)
    training.await_steps(10)

    cluster.coordinator.stop()
    cluster.workers["worker-0"].stop()
    cluster.start_coordinator()
    cluster.cli("wait", training.id, expect=1)

    assert checkpoint_steps(training.output) == [len(training.output.steps)]


def test_a_job_on_s3_keeps_its_steps_and_logs_if_all_daemons_stop(cluster, bucket, tmp_path):
    cluster.storage = bucket / "storage"
    options = [*PATIENT, "--database", tmp_path / "db"]
    cluster.start(options=options)
    # The job's folder is read through the bucket, once it has been downloaded.
    cluster.output = lambda _: Output(tmp_path / "got")
    training = Training(cluster, rarely_saved_job(tmp_path))

    start = stop_and_restart(cluster, training, ["worker-0", "worker-1"], options)

    folder = f"storage/jobs/{training.id}"
    for rank in range(2):
        assert b"finished" in bucket.read(f"{folder}/attempts/2/rank-{rank}.log")
    running = f"{folder}/attempts/3/rank-1.log"
    wait_for(lambda: running in bucket.keys(folder), "the log of a running rank")
    cluster.cancel(training.id)
    wait_for(lambda: not list(cluster.sandbox.temporary.glob("*/logs/**/*.log")), "no copies")
    wait_for(lambda: f"{folder}/status.json" in bucket.keys(folder), "the job's last files")
    bucket.download(folder, training.output.directory)
    assert [step["step"] for step in training.output.steps[:start]] == list(range(1, start + 1))


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_no_program_dies_of_a_closed_pipe(cluster, sandbox, closed_pipe, tmp_path):
    cluster.start(workers=0)
    cluster.workers["mute"] = sandbox.start(
        *("gradmesh-worker", "--coordinator", cluster.address, "--name=mute", "--slots=1"),
        stdout=closed_pipe,
        stderr=closed_pipe,
    )
    wait_for(lambda: "mute" in cluster.listed_workers(), "the worker to join")
    cluster.cli("submit", sandbox.job_file(line_job(tmp_path, 1)), "--wait")
    # An error is reported although the job's id could not be printed.
    diverging = line_job(tmp_path, 1000) | {"optimizer": {"sgd": {"learning_rate": 1e9}}}
    submit = ("submit", sandbox.job_file(diverging), "--wait", "--coordinator", cluster.address)
    failing = sandbox.start("gradmesh", *submit, stdout=closed_pipe)
    assert failing.wait() == 1
    assert "learning rate" in failing.stderr.splitlines()[-1]
    assert cluster.workers["mute"].stop() == 0

    waiting = (cluster.submit(line_job(tmp_path, 1)), "--coordinator", cluster.address)
    cluster.cli("pause", waiting[0])
    for command in [
        ("gradmesh-coordinator", "--version"),
        ("gradmesh", "logs", "--follow", *waiting),
        ("gradmesh", "watch", *waiting),
    ]:
        process = sandbox.start(*command, stdout=closed_pipe)
        assert (process.wait(), process.stderr) == (128 + signal.SIGPIPE, "")
