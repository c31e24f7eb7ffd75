"""A worker whose host or storage is unfit says why, and goes on once that is mended."""

import resource
import shutil
from pathlib import Path

import pytest

from gradmesh.v1.program_pb2 import Program
from harness import ROOT, assert_mentions, bound, wait_for
from jobs import endless_job, line_job
from network import why_unavailable
from recovery import Training

needs_mounts = pytest.mark.skipif(bool(why_unavailable()), reason="needs mount namespaces")


def on_small_disk(folder, size):
    """Returns a command prefix under which `folder` is an empty file system of this size."""
    script = f'mount -t tmpfs -o size={size} none "$1" && shift && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", folder]


def await_fault(cluster, name, text):
    def fault():
        found = cluster.listed_workers().get(name, {}).get("why_unavailable", "")
        return text in found and found

    return wait_for(fault, f"{name} to report {text!r}")


def test_five_of_the_largest_programs_train_on_one_worker(cluster, tmp_path):
    stored = shutil.copytree(ROOT / "tests/frozen/0.1.0", tmp_path / "stored")
    path = stored / "exported/model.gmp"
    program = Program.FromString(path.read_bytes())
    program.variables[0].load_names.extend([program.variables[0].name, "x" * 15_000_000])
    path.write_bytes(program.SerializeToString())
    cluster.start(workers=0)
    options = ["--set=train.steps=2", "--ranks=1"]
    jobs = [cluster.submit(stored / "exported.json", *options) for _ in range(5)]

    cluster.add_worker("only", slots=5)

    for job_id in jobs:
        assert cluster.wait_for_state(job_id, "SUCCEEDED").get("restarts", 0) == 0


def test_a_worker_waits_for_its_storage_and_mends_its_scratch_folder(cluster, sandbox, tmp_path):
    cluster.start(workers=0)
    job_id = cluster.submit(line_job(tmp_path, 3))
    mounted = cluster.storage.rename(tmp_path / "unmounted")
    cluster.storage.mkdir()

    cluster.add_worker("only")

    assert_mentions(await_fault(cluster, "only", "No such file"), str(cluster.storage))
    cluster.wait_for_reason(job_id, "cannot use the storage")
    assert "must see at that same path" in cluster.workers["only"].stderr
    assert not list(cluster.storage.iterdir())
    (cluster.storage / "storage.id").write_text("other")
    await_fault(cluster, "only", "another folder")

    (scratch,) = sandbox.temporary.glob("gradmesh-*")
    shutil.rmtree(scratch.rename(tmp_path / "removed"))
    shutil.rmtree(cluster.storage)
    mounted.rename(cluster.storage)

    assert cluster.wait_for_state(job_id, "SUCCEEDED").get("restarts", 0) == 0
    assert scratch.stat().st_mode & 0o777 == 0o700


def test_a_coordinator_of_another_storage_ends_no_rank(cluster, sandbox, tmp_path):
    training = Training(cluster.start(workers=1), endless_job(tmp_path))
    cluster.wait_for_step(training.id)
    ranks = sandbox.rank_pids()
    cluster.coordinator.stop()
    own, cluster.storage = cluster.storage, tmp_path / "other"

    cluster.start_coordinator()

    await_fault(cluster, "worker-0", "still runs jobs on a storage with another storage.id")
    cluster.coordinator.stop()
    cluster.storage = own
    cluster.start_coordinator()
    training.await_steps()
    assert sandbox.rank_pids() == ranks
    steps = [step["step"] for step in training.output.steps]
    assert steps == list(range(1, len(steps) + 1))
    cluster.cancel(training.id)


@needs_mounts
def test_a_job_waits_while_its_worker_is_full(cluster, sandbox, tmp_path):
    shell = [*on_small_disk("/dev/shm", "32m"), *on_small_disk(sandbox.temporary, "32m")]
    cluster.start(workers=0).add_worker("only", shell=shell)
    root = Path(f"/proc/{cluster.workers['only'].pid}/root")
    shared, temporary = (
        root / str(folder).lstrip("/") / "filler" for folder in ("/dev/shm", sandbox.temporary)
    )
    for filler in (shared, temporary):
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(40_000_000))

    await_fault(cluster, "only", "point TMPDIR at another disk")
    job_id = cluster.submit(line_job(tmp_path, 3))
    temporary.unlink()
    cluster.wait_for_reason(job_id, "/dev/shm is full")
    assert "/dev/shm is full" in cluster.cli("workers").stdout
    shared.unlink()

    assert cluster.wait_for_state(job_id, "SUCCEEDED").get("restarts", 0) == 0


@needs_mounts
def test_a_full_folder_is_not_blamed_for_a_rank_that_is_killed(cluster, sandbox, tmp_path):
    cluster.start(workers=0).add_worker("only", shell=on_small_disk(sandbox.temporary, "32m"))
    training = Training(cluster, endless_job(tmp_path))
    training.await_steps(10)
    filler = Path(f"/proc/{cluster.workers['only'].pid}/root{sandbox.temporary}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(40_000_000))

    training.signal_rank(0)

    warning = training.await_warning("has failed")
    assert warning.index("the process died") < warning.index("is full")
    assert training.status["restarts_by_cause"] == {"rank_died": 1}


@needs_mounts
@pytest.mark.parametrize("cause", ["/dev/shm", "TMPDIR"])
def test_run_names_a_full_folder_at_once(run, sandbox, tmp_path, cause):
    folder = sandbox.temporary if cause == "TMPDIR" else cause
    job = sandbox.job_file(line_job(tmp_path, 3))

    result = run.cli("run", job, "--out=out", expect=1, shell=on_small_disk(folder, "4k"))

    assert_mentions(result.stderr, cause, "is full")
    assert "restart" not in result.stderr


def test_run_names_a_limit_on_open_files_unless_it_can_raise_it(run, sandbox, tmp_path):
    job = sandbox.job_file(line_job(tmp_path, 3))

    def run_within(soft, hard, ranks, **settings):
        def limit():
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

        options = [f"--out=out-{hard}", f"--ranks={ranks}"]
        return run.cli("run", job, *options, preexec_fn=limit, **settings).stderr

    # The worker sees that 24 are too few, and learns it of 32 from mpirun.
    for limit, ranks in [(24, 1), (32, 5)]:
        message = run_within(limit, limit, ranks, expect=1)
        assert_mentions(message.splitlines()[-1], "open files have run out", f"limit of {limit}")
        assert "restart 2" not in message
    run_within(24, 1024, ranks=1)


def test_a_worker_beside_the_coordinator_offers_its_network(network, cluster, sandbox):
    address = network.add_host("head")
    hosts = sandbox.directory / "hosts"
    hosts.write_text("127.0.0.1 localhost\n127.0.1.1 head\n")
    cluster.shell = [*network.shell_of("head"), *bound(hosts, "/etc/hosts")]
    cluster.address = "0.0.0.0:0"
    cluster.start(workers=0, options=["--insecure"])
    cluster.address = cluster.address.replace("0.0.0.0", "head")

    cluster.add_worker("head", shell=cluster.shell)

    assert cluster.listed_workers()["head"]["address"] == address
