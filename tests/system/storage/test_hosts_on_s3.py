"""Hosts that share nothing but the network train from S3, with TLS on every call to a server."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from clusters import Cluster
from harness import wait_for
from object_store import SECRET_KEY, ObjectStore
from outputs import Output
from recovery import Injector, Training, assert_same_bits, sturdy_job, with_steps

HOSTS = ["alpha", "beta", "gamma"]


class CloudCluster(Cluster):
    """Each host has its own disk in place of the sandbox's folders. The CLI runs on `head`."""

    def __init__(self, sandbox, network):
        super().__init__(sandbox)
        self.network = network
        self.address = network.add_host("head") + ":0"
        self._disks = {}
        sandbox.environment["HOME"] = str(sandbox.directory)
        sandbox.environment.pop("XDG_CACHE_HOME", None)
        # Ranks sleep through most of each step, so that they cost little while the test waits.
        self.injector = Injector(sandbox)
        self.injector.arm("backward", "slow 0.03", "--rank")

    def on_disk_of(self, host, path):
        return self._disks[host] / path.relative_to("/")

    def install(self, host, *secrets):
        """Gives a host an empty disk with these of the secrets, and returns its command prefix."""
        self._disks[host] = self.sandbox.new_path("disk-of-" + host)
        for folder in [self.injector.directory, *(self.secrets / name for name in secrets)]:
            shutil.copytree(folder, self.on_disk_of(host, folder))
        folders = [Path("/var/tmp"), self.sandbox.temporary, self.sandbox.directory]
        return self.network.isolated_shell_of(host, self._disks[host], folders)

    def submit(self, job):
        path = self.sandbox.job_file(job)
        shutil.copy(path, self.on_disk_of("head", path))
        return super().submit(path)

    def download(self, job_id):
        out = self.sandbox.new_path("model")
        self.cli("download", job_id, "--out", out)
        return Output(self.on_disk_of("head", out))


@pytest.fixture
def store(tmp_path_factory):
    with ObjectStore(tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.fixture
def cloud(store, sandbox, network):
    cluster = CloudCluster(sandbox, network)
    yield cluster
    cluster.stop()


def await_commit(training):
    """Waits for a checkpoint of a step that the job has not reached yet."""
    step = training.step

    def has_one():
        return any(int(one["step"]) > step for one in training.status.get("checkpoints", []))

    wait_for(has_one, f"a checkpoint after step {step}")


def test_three_hosts_lose_a_host_the_coordinator_and_the_store(cloud, store, network, run, sandbox):
    job = sturdy_job(sandbox.directory, resources={"ranks": 3}, checkpoint={"every_steps": 20})
    bucket = store.new_bucket()
    url = bucket.write("data/pairs.jsonl", job["data"]["train"])
    address = network.add_host("store")
    certificate = store.move_to_host(network.shell_of("store"), address)
    cloud.storage = bucket / "storage"
    cloud.secure("--allow-root", bucket / "data")
    (cloud.secrets / "store").mkdir()
    trusted = shutil.copy(certificate, cloud.secrets / "store")
    sandbox.environment |= store.environment | {"AWS_CA_BUNDLE": trusted}
    options = ["--database", sandbox.directory / "coordinator.db"]
    cloud.shell = cloud.install("head", "store", "coordinator", "admin")
    cloud.start_coordinator(*options)
    for name in HOSTS:
        network.add_host(name)
        shell = cloud.install(name, "store", "worker")
        seen = subprocess.check_output([*shell, "ls", sandbox.directory, cloud.secrets], text=True)
        names = {word for word in seen.split() if "/" not in word}
        assert names == {cloud.injector.directory.name, "secrets", "store", "worker"}
        cloud.add_worker(name, shell=shell)
    training = Training(cloud, job | {"data": job["data"] | {"train": url, "eval": url}})
    await_commit(training)
    assert training.status["workers"] == HOSTS

    # A new host, with an empty disk, takes the place of the lost one.
    network.cut("gamma")
    cloud.workers["gamma"].stop(signal.SIGKILL)
    assert "gamma" in training.await_warning("has failed")
    network.add_host("delta")
    cloud.add_worker("delta", shell=cloud.install("delta", "store", "worker"))
    await_commit(training)
    assert training.status["workers"] == ["alpha", "beta", "delta"]

    cloud.coordinator.stop(signal.SIGKILL)
    cloud.start_coordinator(*options)
    await_commit(training)

    store.stop()
    training.await_warning("the store does not answer")
    store.start()
    await_commit(training)

    ended = cloud.download(training.resume_briefly())
    cloud.stop()
    cloud.injector.disarm("backward")
    calm = with_steps(job, len(ended.steps)) | {"checkpoint": {"enabled": False}}
    assert_same_bits(ended, run(calm))
    for log in [*sandbox.directory.glob("*.err"), *sandbox.directory.glob("disk-of-*/**/*.log")]:
        assert SECRET_KEY not in log.read_text(), log
