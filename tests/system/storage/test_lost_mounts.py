"""Storage goes away under a running job, and comes back."""

import shutil
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from gradmesh.v1.coordinator_pb2 import SubmitJobRequest
from harness import assert_mentions, bound
from jobs import constant, layer, line_job, loss
from outputs import Output
from recovery import Injector, Training, assert_same_bits, history, sturdy_job


@contextmanager
def unmounted(folder):
    """Leaves an empty folder at the path, as unmounting does, and checks that it stays empty."""
    away = folder.rename(folder.with_name("away"))
    folder.mkdir()
    try:
        yield
        assert list(folder.iterdir()) == []
    finally:
        shutil.rmtree(folder)
        away.rename(folder)


def test_a_cluster_loses_no_line_and_uses_no_retry(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    injector.hold_save(200)
    training = Training(cluster.start(), sturdy_job(tmp_path, recovery={"max_retries": 0}))

    with ExitStack() as outage:
        with injector.between_saves(training.output, committed=100, ranks=2):
            outage.enter_context(unmounted(cluster.storage))
        warning = training.await_warning("metrics and checkpoints have to wait")
    training.await_steps(300)

    assert_mentions(warning, str(cluster.storage), "may not be mounted")
    assert training.status.get("restarts", 0) == 0
    assert "have to wait" in history(training.output)
    training.assert_ends_as_if_undisturbed()


def test_a_mount_that_goes_during_a_write_uses_no_retry(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    injector.arm("fsync", "hang", "gradmesh-prepare", "manifest.pb")
    job = line_job(tmp_path, 1) | {"recovery": {"max_retries": 0}}
    training = Training(cluster.start(workers=1), job)
    injector.await_strike("fsync")

    with unmounted(cluster.storage):
        injector.disarm("fsync")
        training.await_warning("waits for the storage")

    cluster.wait_for_state(training.id, "SUCCEEDED")


def test_a_submission_in_an_outage_names_the_storage_and_takes_no_id(cluster, sandbox, tmp_path):
    job = sandbox.job_file(line_job(tmp_path, 1))
    request = SubmitJobRequest(file={"path": str(job), "text": job.read_text()})
    cluster.start(workers=0)

    with unmounted(cluster.storage), grpc.insecure_channel(cluster.address) as channel:
        submit = channel.unary_unary("/gradmesh.v1.Coordinator/SubmitJob")
        with pytest.raises(grpc.RpcError, match="may not be mounted"):
            submit(request.SerializeToString())

    assert cluster.submit(job) == 1


@pytest.mark.parametrize(
    ("process", "call", "place"),
    [("--rank 0", "fsync", "/model.safetensors"), ("coordinator", "rename", "/model.safetensors$")],
    ids=["while it is written", "while it is published"],
)
def test_a_run_does_not_succeed_until_its_model_is_on_the_storage(
    run, sandbox, tmp_path, process, call, place
):
    job = sturdy_job(tmp_path, steps=120, recovery={"max_retries": 0})
    undisturbed = run(job)
    injector = Injector(sandbox)
    injector.arm(call, "hang", process, place)
    mount = tmp_path / "mount"
    running = run.start(job, "--out", mount / "run")
    injector.await_strike(call)

    with unmounted(mount):
        injector.disarm(call)
        running.wait_for_log("unmounted|may not be mounted")
        assert running.returncode is None

    assert running.wait() == 0, running.stderr
    assert_same_bits(Output(mount / "run"), undisturbed)


def test_a_model_that_does_not_fit_leaves_the_disk_as_free_as_it_was(sandbox, tmp_path):
    job = line_job(tmp_path, 1) | {
        "checkpoint": {"enabled": False},
        "recovery": {"save_timeout": 0, "max_retries": 0},
    }
    job["model"]["layers"] = [
        layer("dense", "wide", "x", units=1_000_000, kernel_initializer=constant(0)),
        layer("dense", "out", "wide", units=1, kernel_initializer=constant(0)),
    ]
    job["losses"] = [loss("mse", "out")]
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=8m none "$0" && "$@"; echo "$?"; du -sk "$0"'
    shell = [*bound(disk, disk), "sh", "-c", script, disk]

    process = sandbox.start(
        "gradmesh", "run", sandbox.job_file(job), "--out", disk / "run", shell=shell
    )
    process.wait()

    assert_mentions(process.stderr, "the model is not saved", "No space left on device")
    status, kilobytes = process.stdout.split()[-3:-1]
    assert status == "1"
    assert int(kilobytes) < 200
