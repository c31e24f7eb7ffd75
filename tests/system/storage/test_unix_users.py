"""What the other Unix users of a host can do to a cluster's files and to its coordinator."""

import json
import os
import signal
import socket
import stat
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import grpc
import pytest

import gradmesh
from gradmesh.v1 import coordinator_pb2
from harness import DEADLINE_SECONDS, assert_mentions, bound, wait_for
from jobs import line_job

STRANGER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
# The stranger keeps the capability to read any file only because the programs may lie in a folder
# that is closed to it. Its sockets are its own all the same.
AS_STRANGER = [
    "setpriv",
    *(f"--reuid={STRANGER}", f"--regid={STRANGER}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def public(sandbox):
    """A folder that every user can reach and list."""
    sandbox.temporary.chmod(0o755)
    (folder := sandbox.temporary / "public").mkdir()
    return folder


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def readable_by_stranger(folder, group=STRANGER):
    """Returns the files that the stranger can read, even by a path that it cannot list."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    script = 'for file; do test -r "$file" && echo "$file"; done; true'
    command = ["/bin/sh", "-c", script, "sh", *files]
    found = subprocess.check_output(command, user=STRANGER, group=group, extra_groups=[], text=True)
    return {str(Path(line).relative_to(folder)) for line in found.splitlines()}


@contextmanager
def strangers_socket(family=socket.AF_INET):
    """Yields a TCP socket that the kernel knows as the stranger's."""
    with socket.socket(family) as made:
        os.fchown(made.fileno(), STRANGER, STRANGER)
        made.settimeout(DEADLINE_SECONDS)
        yield made


@needs_root
def test_stored_files_are_private_and_open_ones_are_closed_at_the_start(cluster, public, tmp_path):
    cluster.storage = public / "storage"
    cluster.storage.mkdir()
    (cluster.storage / "notes.txt").write_text("not gradmesh's")
    (public / "cache").mkdir()
    (public / "cache/other.txt").write_text("not gradmesh's")
    options = ["--cache", public / "cache"]
    others = {"storage/notes.txt", "cache/other.txt"}
    cluster.secure().start(workers=1, options=options)
    cluster.submit(line_job(tmp_path, 3), "--wait")
    # This command awaits the copy of the job's record, so no draft is left to come and go.
    cluster.cli("share", 1)

    for pattern in ("uploads/*/*", "jobs/1/checkpoints/*/*", "jobs/1/attempts/*/*.log", "*.db-wal"):
        assert list(cluster.storage.glob(pattern)), pattern
    open_paths = {str(p.relative_to(public)) for p in public.rglob("*") if mode_of(p) & 0o077}
    assert open_paths == others | {"storage", "cache"}

    cluster.coordinator.stop(signal.SIGKILL)
    subprocess.run(["chmod", "-R", "go+rX", public], check=True)
    was_open = readable_by_stranger(public)
    assert {"storage/jobs/1/model.safetensors", "storage/coordinator.db-wal"} <= was_open
    assert any(name.startswith("cache/admin/") for name in was_open)
    cluster.start_coordinator(*options)

    assert readable_by_stranger(public) == others | {"storage/storage.id"}


@needs_root
def test_a_worker_of_another_user_shares_the_storage_through_a_group(cluster, public, sandbox):
    cluster.storage = public / "storage"
    cluster.storage.mkdir()
    os.chown(cluster.storage, 0, STRANGER)
    cluster.storage.chmod(0o2770)
    cluster.secure().start(workers=0, options=["--umask=007"])
    worker = sandbox.temporary / "worker"
    (cluster.secrets / "worker").rename(worker)
    (cluster.secrets / "worker").symlink_to(worker)
    subprocess.run(["chown", "-R", str(STRANGER), worker], check=True)
    # Unlike open, access ignores capabilities unless this bit is set.
    shell = ["setpriv", "--securebits=+no_setuid_fixup", "--bounding-set=-all,+dac_read_search"]
    shell += [*AS_STRANGER[1:], "env", f"TMPDIR={worker}", f"HOME={worker}"]
    cluster.add_worker("node", options=["--umask=007"], shell=shell)

    output = cluster.output(cluster.submit(line_job(sandbox.directory, 3), "--wait"))

    assert output.model_path.stat().st_uid == STRANGER
    assert mode_of(output.model_path) == mode_of(output.directory / "job.log") == 0o660


@needs_root
def test_a_folder_that_cannot_be_closed_stops_the_coordinator(sandbox, public):
    (jobs := public / "storage/jobs").mkdir(parents=True)
    jobs.chmod(0o777)
    os.chown(jobs.parent, STRANGER, STRANGER)
    options = ["--storage", jobs.parent, "--listen=127.0.0.1:0", "--metrics-listen=off"]

    refused = sandbox.start("gradmesh-coordinator", *options, shell=AS_STRANGER)
    assert refused.wait() == 1
    assert_mentions(refused.stderr, f"{jobs} is open", "(uid 0)", "chmod 700", "--umask 000")
    told = sandbox.start("gradmesh-coordinator", *options, "--umask=000", shell=AS_STRANGER)
    told.wait_for_log("listening on")
    assert told.stop() == 0
    misspelt = sandbox.start("gradmesh-coordinator", *options, "--umask=750")
    assert misspelt.wait() == 2
    assert_mentions(misspelt.stderr, '"750"', "027")


def test_the_output_of_run_follows_the_users_umask(run, tmp_path):
    os.umask(0o027)
    result = run(line_job(tmp_path, 3))
    modes = {(path.is_dir(), mode_of(path)) for path in result.directory.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_without_accounts_only_the_coordinators_user_is_served(cluster, sandbox, host):
    if host == "[::1]" and not Path("/proc/net/if_inet6").read_text():
        pytest.skip("needs IPv6")
    cluster.address = f"{host}:0"
    cluster.start(workers=1)
    address = f"--coordinator={cluster.address}"

    for command in (["gradmesh", "jobs"], ["gradmesh-worker", "--metrics-listen=off"]):
        refused = sandbox.start(*command, address, shell=AS_STRANGER, env={"TMPDIR": "/tmp"})
        assert refused.wait() == 1
        assert_mentions(refused.stderr, f"not uid {STRANGER}", "gradmesh init", "--insecure")
    with gradmesh.Client(cluster.address) as client:
        assert [worker.name for worker in client.workers()] == ["worker-0"]

    cluster.coordinator.stop()
    cluster.start_coordinator("--insecure")
    assert sandbox.start("gradmesh", "jobs", address, shell=AS_STRANGER).wait() == 0


@needs_root
@pytest.mark.parametrize(("options", "status"), [([], 1), (["--insecure"], 0)])
def test_a_unix_socket_is_closed_to_other_users(sandbox, public, options, status):
    address = f"unix:{public}/socket"
    options = ["--storage=storage", "--listen", address, "--metrics-listen=off", *options]
    os.umask(0)
    coordinator = sandbox.start("gradmesh-coordinator", *options)
    coordinator.wait_for_log("listening on")

    assert sandbox.start("gradmesh", "jobs", "--coordinator", address).wait() == 0
    other = sandbox.start("gradmesh", "jobs", "--coordinator", address, shell=AS_STRANGER)
    assert other.wait() == status, other.stderr
    assert coordinator.stop() == 0


@needs_root
def test_nothing_is_sent_to_another_users_coordinator(cluster, sandbox, public, monkeypatch):
    cluster.start(workers=1)
    worker = cluster.workers["worker-0"]
    os.chown(public, STRANGER, STRANGER)
    cluster.coordinator.stop()
    options = ["--storage", public, "--listen", cluster.address, "--metrics-listen=off"]
    other = sandbox.start("gradmesh-coordinator", *options, shell=AS_STRANGER)
    other.wait_for_log("listening on")
    advice = f"GRADMESH_COORDINATOR_USER={STRANGER}"

    worker.wait_for_log(advice)
    job = sandbox.job_file(line_job(sandbox.directory, 1))
    assert advice in cluster.cli("submit", job, expect=1).stderr
    with gradmesh.Client(cluster.address) as client:
        with pytest.raises(gradmesh.AccessError, match=advice):
            client.submit(job)
        monkeypatch.setenv("GRADMESH_COORDINATOR_USER", str(STRANGER))
        assert (list(client.jobs()), list(client.workers())) == ([], [])
    cluster.cli("jobs", env={"GRADMESH_COORDINATOR_USER": STRANGER})

    assert other.stop() == 0
    cluster.start_coordinator()
    wait_for(cluster.listed_workers, "the worker to join its own coordinator again")


@needs_root
def test_metrics_give_other_users_no_names_of_jobs(cluster, tmp_path):
    cluster.start(workers=1)
    cluster.submit(line_job(tmp_path, 1, name="merger"), "--wait")
    host, port = cluster.metrics_address.split(":")

    with urlopen(f"http://{cluster.metrics_address}/metrics") as page:
        assert 'gradmesh_job_step{job_id="1",job_name="merger"} 1' in page.read().decode()
    with strangers_socket() as connection:
        connection.connect((host, int(port)))
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        text = connection.makefile().read()
    assert 'gradmesh_job_step{job_id="1"} 1' in text
    assert "merger" not in text


def test_checkpoints_are_read_through_the_coordinator_where_the_storage_is_not(cluster, tmp_path):
    cluster.start(workers=1)
    job = line_job(tmp_path, 100)
    job["model"]["layers"].insert(0, {"name": "wide", "inputs": ["x"], "dense": {"units": 300_000}})
    job["model"]["layers"][1]["inputs"] = ["wide"]
    job |= {"optimizer": {"sgd": {"learning_rate": 0.001}}, "train": {"batch_size": 4, "steps": 2}}
    first = cluster.submit(job, "--wait")
    listed = cluster.cli("checkpoints", first, "--json").stdout
    (tmp_path / "empty").mkdir()
    cluster.shell = bound(tmp_path / "empty", cluster.storage)

    assert cluster.cli("checkpoints", first, "--json").stdout == listed
    cluster.cli("export", first, "--out", "exported")
    model = (tmp_path / "exported/model.safetensors").read_bytes()
    assert model == cluster.output(first).model_path.read_bytes()
    (checkpoint,) = json.loads(listed)["checkpoints"]
    next(Path(checkpoint["directory"]).glob("*.safetensors")).unlink()
    assert "1 damaged checkpoint" in cluster.cli("checkpoints", first, expect=1).stderr

    with grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0)]) as channel:
        read = channel.unary_unary("/gradmesh.v1.Coordinator/ReadJobFile")
        for name in ("checkpoints/../../../storage.id", "checkpoints/../", "attempts/"):
            request = coordinator_pb2.ReadJobFileRequest(id=first, name=name)
            with pytest.raises(grpc.RpcError, match="has no file"):
                read(request.SerializeToString())
