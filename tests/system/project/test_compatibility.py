"""What earlier versions stored still opens, and what programs rely on is still there."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from comparisons import assert_close, assert_same_training
from freeze import FINISHED, FROZEN, MOUNT, PAUSED, open_cluster
from harness import bound
from interface import current_facts, recorded_facts
from outputs import Output
from recovery import Injector


@pytest.fixture(params=sorted(path.name for path in FROZEN.iterdir() if path.is_dir()))
def stored(request, sandbox):
    return shutil.copytree(FROZEN / request.param, sandbox.directory / "stored")


def answer(stored, name):
    return json.loads((stored / "answers.json").read_text())[name]


def job_folder(stored, job_id):
    return Output(stored / f"storage/jobs/{job_id}")


def test_a_model_predicts_the_same(stored, run):
    rows = run.predict(job_folder(stored, FINISHED), "--data", stored / "rows.csv")
    assert_close(dict(enumerate(rows)), dict(enumerate(answer(stored, "predictions"))))


def test_a_checkpoint_goes_on_to_the_same_model_on_another_mesh(stored, run):
    paused = job_folder(stored, PAUSED)
    done = len(paused.steps)
    resumed = run(stored / "job.json", "--resume", "--mesh=model=3", out=paused.directory)

    assert sum(resumed.rows_by_rank) == 8 * (16 - done) < 8 * 16
    assert_same_training(resumed, job_folder(stored, FINISHED))


def test_an_exported_program_trains_the_same(stored, run):
    assert_close(run(stored / "exported.json").losses, answer(stored, "exported_losses"))


def test_a_cluster_keeps_its_jobs_accounts_and_uploads(stored, sandbox):
    if subprocess.run([*bound(stored, MOUNT), "true"]).returncode:
        pytest.skip("needs the privilege to make namespaces")
    job = json.loads((stored / "job.json").read_text())
    (stored / "rows.csv").rename(sandbox.directory / "rows.csv")
    cluster = open_cluster(sandbox)
    try:
        finished = cluster.status(FINISHED)
        assert (finished["state"], finished["labels"]) == ("SUCCEEDED", {"kind": "frozen"})
        cluster.cli("download", FINISHED, "--out", "download")
        cluster.cli("resume", PAUSED)
        cluster.cli("wait", PAUSED)
        assert_same_training(cluster.output(PAUSED), Output(sandbox.directory / "download"))
        assert cluster.submit(job) == PAUSED + 1
    finally:
        cluster.stop()


def assert_takes_over(cluster, stored, sandbox):
    """The finished job is still there, and the paused one ends with the same model."""
    cluster.add_worker("worker", slots=2)
    finished = cluster.status(FINISHED)
    assert (finished["state"], finished["owner"]) == ("SUCCEEDED", "admin")
    assert finished["directory"] == f"{cluster.storage}/jobs/{FINISHED}"
    cluster.cli("resume", PAUSED)
    cluster.cli("wait", PAUSED)
    for job_id in (FINISHED, PAUSED):
        cluster.cli("download", job_id, "--out", f"job-{job_id}")
    assert_same_training(*(Output(sandbox.directory / f"job-{n}") for n in (PAUSED, FINISHED)))


def test_a_moved_storage_is_taken_over_despite_interruptions(stored, cluster, sandbox):
    cluster.storage = stored / "storage"
    injector = Injector(sandbox)

    def start_and_kill_at(call, place):
        injector.arm(call, "kill", "gradmesh-coordinator", place)
        flags = ["--storage", cluster.storage, "--listen=127.0.0.1:0", "--metrics-listen=off"]
        assert sandbox.start("gradmesh-coordinator", *flags).wait() == -signal.SIGKILL

    # Half a write-ahead log and no copies are what a crash within the upgrade's commit leaves.
    start_and_kill_at("pwrite", "/records/")
    log = cluster.storage / "coordinator.db-wal"
    assert log.stat().st_size > 0
    os.truncate(log, log.stat().st_size // 2)
    start_and_kill_at("rename", f"records/{PAUSED}$")
    cluster.start_coordinator()
    cluster.stop()

    # The upgrade has left all that a rebuild needs.
    (cluster.storage / "coordinator.db").unlink()
    cluster.start_coordinator("--rebuild-database")
    assert_takes_over(cluster, stored, sandbox)


def test_a_storage_that_is_copied_into_a_bucket_is_taken_over(stored, bucket, cluster, sandbox):
    database = (stored / "storage/coordinator.db").rename(sandbox.directory / "coordinator.db")
    for path in (stored / "storage").rglob("*"):
        if path.is_file():
            bucket.write(str(path.relative_to(stored)), path)
    cluster.storage = bucket / "storage"
    cluster.start_coordinator("--database", database)
    assert_takes_over(cluster, stored, sandbox)


def test_jobs_are_rebuilt_from_their_folders_alone(stored, cluster):
    cluster.storage = stored / "storage"
    (cluster.storage / "coordinator.db").unlink()
    shutil.rmtree(cluster.storage / "records", ignore_errors=True)
    cluster.start(workers=1, slots=2, options=["--rebuild-database"])

    finished, lost = cluster.status(FINISHED), cluster.status(PAUSED)
    assert (finished["state"], finished["owner"]) == ("SUCCEEDED", "admin")
    assert finished["labels"] == {"kind": "frozen"}
    assert lost["state"] == "FAILED"
    assert f"--resume {PAUSED}" in lost["reason"]
    resumed = cluster.submit(stored / "job.json", "--resume", PAUSED, "--wait")
    assert resumed == PAUSED + 1
    assert sum(cluster.output(resumed).rows_by_rank) < 8 * 16
    assert_same_training(cluster.output(resumed), job_folder(stored, FINISHED))


def test_the_interface_only_grows():
    (shown, others), recorded = current_facts(), recorded_facts()
    assert not sorted(recorded - shown - others), "programs or stored data may rely on these"
    assert not sorted(shown - recorded), "run: ./dev exec python tests/system/support/interface.py"
