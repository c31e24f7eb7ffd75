"""The two kinds of storage on which the soak test runs its clusters, and their faults.

Both give the test `files`, with the methods of a Bucket, by a way that no fault affects. Each
context manager holds a fault, and begins its body once that fault has struck.
"""

import errno
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from faulty_proxy import FAULTS
from harness import wait_for

ACTIONS = {signal.SIGKILL: "kill", signal.SIGSTOP: "stop"}


@cache
def can_mount():
    return subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0


def try_to_signal(pid, signal_number):
    """Returns False if there is no such process, since a job may restart at any time."""
    with suppress(ProcessLookupError):
        if pid:
            os.kill(pid, signal_number)
            return True
    return False


class Folder:
    """Reads and writes a folder as if it were a Bucket."""

    def __init__(self, root):
        self.root = root

    def read(self, key):
        return (self.root / key).read_bytes()

    def write(self, key, contents):
        (self.root / key).write_bytes(contents)

    def remove(self, key):
        (self.root / key).unlink()

    def keys(self, folder):
        paths = (
            parent / name for parent, _, names in (self.root / folder).walk() for name in names
        )
        return sorted(str(path.relative_to(self.root)) for path in paths)

    def download(self, folder, target):
        return shutil.copytree(self.root / folder, target)


class DiskStorage:
    """A small disk in a mount namespace of its own, or without the privilege, a plain folder."""

    def __init__(self, sandbox, injector, dice):
        self.injector, self.dice = injector, dice
        self.path = sandbox.directory / "storage"
        self.path.mkdir()
        self.options, self.shell, self.files = [], (), Folder(self.path)
        self._disk = sandbox.directory / "disk"
        self._namespace = None

    def __enter__(self):
        if not can_mount():
            return self
        self._disk.mkdir()
        script = f"mount -t tmpfs -o size=48m none {shlex.quote(str(self._disk))} && echo && cat"
        self._namespace = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._namespace.stdout.readline()
        pid = self._namespace.pid
        self.shell = ["nsenter", f"--target={pid}", "--mount", "env", "-C", self.path.parent]
        self.files = Folder(Path(f"/proc/{pid}/root{self._disk}"))
        self._run("mount", "--bind", self._disk, self.path)
        return self

    def __exit__(self, *_):
        if self._namespace:
            self._namespace.communicate()

    def signal_in_a_save(self, rank, signal_number):
        call = self.dice.choice(["pwrite", "fsync"])
        self.injector.arm(call, ACTIONS[signal_number], f"--rank {rank}", "/checkpoints/")
        self.injector.await_strike(call)

    def kill_in_a_commit(self, pid):
        call = self.dice.choice(["pwrite", "fsync", "rename"])
        self.injector.arm(call, "kill", "gradmesh-coordinator", "/checkpoints")
        assert self.injector.await_strike(call) == pid

    @contextmanager
    def full(self):
        with (self.files.root / "ballast").open("wb", buffering=0) as ballast:

            def fill():
                try:
                    while True:
                        ballast.write(bytes(1 << 20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

            def has_struck():
                # The coordinator frees space as it removes old checkpoints.
                fill()
                return self.injector.struck("no_space")

            fill()
            self.injector.arm("no_space", "watch", "gradmesh")
            wait_for(has_struck, "the full disk to refuse a write")
            self.injector.disarm("no_space")
            yield
        self.files.remove("ballast")

    @contextmanager
    def unmounted(self):
        self._run("umount", "--lazy", self.path)
        self.injector.arm("storage", "watch", "gradmesh", str(self.path))
        self.injector.await_strike("storage")
        self.injector.disarm("storage")
        yield
        self._run("mount", "--bind", self._disk, self.path)
        # Outside the namespace, the path is the bare mount point. A call that the unmounting has
        # overtaken may leave an empty file there, but nothing that was stored.
        bare = Folder(self.path)
        assert [key for key in bare.keys("") if bare.read(key)] == []

    def _run(self, *command):
        subprocess.run([*self.shell, *command], check=True)


class S3Storage:
    """A bucket of a real server, which the cluster reaches through a FaultyProxy."""

    def __init__(self, sandbox, bucket, proxy, dice):
        self.sandbox, self.files, self.proxy, self.dice = sandbox, bucket, proxy, dice
        self.path, self.shell = f"s3://{bucket.name}", ()
        self.options = ["--database", sandbox.directory / "coordinator.db"]
        sandbox.environment["AWS_ENDPOINT_URL"] = proxy.endpoint

    def signal_in_a_save(self, rank, signal_number):
        self._at_upload(
            f"/rank-{rank}.safetensors", lambda: self.sandbox.rank_pids().get(rank), signal_number
        )

    def kill_in_a_commit(self, pid):
        self._at_upload("/manifest.json", lambda: pid, signal.SIGKILL)

    @contextmanager
    def flaky(self):
        rate = self.dice.uniform(0.1, 0.6)
        with self._failing(lambda _: self.dice.random() < rate and self.dice.choice(FAULTS), 5):
            yield

    @contextmanager
    def away(self):
        fault = self.dice.choice(["reset", "slow_down", "internal_error"])
        with self._failing(lambda _: fault, 8):
            yield

    @contextmanager
    def _failing(self, choose, times):
        goal = self.proxy.strikes() + times
        self.proxy.choose = choose
        wait_for(lambda: self.proxy.strikes() >= goal, f"{times} requests to fail")
        yield
        self.proxy.mend()

    def _at_upload(self, ending, find_pid, signal_number):
        """Signals a process in an upload, which may or may not still take effect."""

        def choose(request):
            if request.operation != "PUT" or not request.target.endswith(ending):
                return None
            if not try_to_signal(find_pid(), signal_number):
                return None
            self.proxy.mend()
            return self.dice.choice(["reset", "lost_answer"])

        before = self.proxy.strikes()
        self.proxy.choose = choose
        wait_for(lambda: self.proxy.strikes() > before, f"an upload of {ending}")
