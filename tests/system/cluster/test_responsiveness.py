"""Status, the job list, cancel and /metrics answer while planning or the storage hangs."""

import errno
import json
import signal
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

from harness import DEADLINE_SECONDS, wait_for
from jobs import endless_job, layer, line_job, loss
from recovery import Injector, history

NOT_STORED = "not stored yet"


@contextmanager
def hanging(injector, call, place):
    """Makes the coordinator's calls about `place` hang, and checks that one of them did."""
    injector.arm(call, "hang", "gradmesh-coordinator", place)
    try:
        yield
        assert injector.struck(call)
    finally:
        injector.disarm(call)


def assert_answers(cluster, job_id):
    """Returns the job's status, after the job list and /metrics have answered too."""
    listed = json.loads(cluster.cli("jobs", "--json").stdout)["jobs"]
    assert job_id in [int(job["id"]) for job in listed]
    url = f"http://{cluster.metrics_address}/metrics"
    with build_opener(ProxyHandler({})).open(url, timeout=DEADLINE_SECONDS) as page:
        assert "gradmesh_workers 1" in page.read().decode()
    return cluster.status(job_id)


def largest_job(folder):
    """Has as many layers and ranks as a job may have, and fits in no layout."""
    names = ["x", *(f"d{number}" for number in range(2000))]
    layers = [layer("dense", name, names[at], units=64) for at, name in enumerate(names[1:])]
    layers[-1]["dense"]["units"] = 1
    return line_job(folder, 1) | {
        "model": {"layers": layers},
        "losses": [loss("mse", names[-1])],
        "resources": {"ranks": 4096, "device_memory": 1000},
    }


def test_the_largest_job_is_planned_in_the_background(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    cluster.start(workers=1, slots=2)

    with hanging(injector, "pthread_setname_np", "planning-1$"):
        held = cluster.submit(largest_job(tmp_path))
        injector.await_strike("pthread_setname_np")
        assert assert_answers(cluster, held)["state"] == "PREPARING"
        cluster.submit(line_job(tmp_path, 1), "--wait")
        cluster.cli("cancel", held)
        assert assert_answers(cluster, held)["state"] == "CANCELLED"

    planned = cluster.submit(largest_job(tmp_path))
    wait_for(lambda: assert_answers(cluster, planned)["state"] == "FAILED", "the planner's answer")
    assert "does not fit" in cluster.status(planned)["reason"]
    assert cluster.status(held)["state"] == "CANCELLED"


def test_frozen_storage(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    cluster.start(workers=1)
    running = cluster.submit(endless_job(tmp_path))
    cluster.wait_for_step(running)
    ranks = sandbox.rank_pids()

    with hanging(injector, "storage", str(cluster.storage)):
        injector.await_strike("storage")
        submitting = cluster.start_cli("submit", sandbox.job_file(line_job(tmp_path, 1)))
        assert assert_answers(cluster, running)["state"] == "RUNNING"

        cancel = cluster.cli("cancel", running, expect=1)

        assert cancel.stdout == ""
        assert NOT_STORED in cancel.stderr
        status = assert_answers(cluster, running)
        assert status["state"] == "CANCELLED"
        assert NOT_STORED in status["warnings"][-1]
        assert sandbox.rank_pids() == ranks, "a worker heard of the cancel before the database"
        assert submitting.returncode is None

    assert submitting.wait() == 0
    cluster.wait_for_state(int(submitting.stdout.split()[0]), "SUCCEEDED")
    assert NOT_STORED not in json.dumps(cluster.status(running))
    assert cluster.output(running).status["state"] == "CANCELLED"


def test_a_hung_folder_holds_up_only_its_own_job(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    cluster.start(workers=1, slots=2)
    stuck = cluster.submit(endless_job(tmp_path))
    cluster.wait_for_step(stuck)

    with hanging(injector, "storage", f"/jobs/{stuck}/"):
        injector.await_strike("storage")
        cluster.submit(line_job(tmp_path, 1), "--wait")
        cluster.cli("cancel", stuck)
        wait_for(lambda: not sandbox.rank_pids(), "the cancelled job's rank to end")

    wait_for(lambda: "cancelled on request" in history(cluster.output(stuck)), "the job's log")


def test_a_cancel_that_succeeds_is_stored(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    cluster.start(workers=0)
    job_id = cluster.submit(line_job(tmp_path, 1))
    injector.arm("storage", "sleep 0.5", "gradmesh-coordinator", "coordinator.db")

    # A disk that is slower still fails the call, and repeating the cancel is harmless.
    cluster.cancel(job_id)
    cluster.coordinator.stop(signal.SIGKILL)

    assert injector.struck("storage")
    cluster.start_coordinator()
    assert cluster.status(job_id)["state"] == "CANCELLED"


def test_a_change_that_the_database_refuses_is_not_confirmed(cluster, sandbox, tmp_path):
    injector = Injector(sandbox)
    cluster.start(workers=0)
    job_id = cluster.submit(line_job(tmp_path, 1))
    injector.arm("storage", f"fail {errno.ENOSPC}", "gradmesh-coordinator", "coordinator.db")

    for command in (["share", job_id, "ann"], ["pause", job_id], ["cancel", job_id]):
        refused = cluster.cli(*command, expect=1)
        assert refused.stdout == ""
        assert refused.stderr.startswith(f"gradmesh: job {job_id}: the ")
        assert "is not stored" in refused.stderr

    assert injector.struck("storage")
    injector.disarm("storage")
    wait_for(lambda: NOT_STORED not in json.dumps(cluster.status(job_id)), "the stored changes")
    assert cluster.cli("cancel", job_id).stdout == f"job {job_id} is cancelled\n"
    assert not cluster.status(job_id).get("shared_with")
