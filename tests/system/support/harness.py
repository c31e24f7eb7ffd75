"""Runs the real programs as a user would.

A Sandbox starts programs and tracks their processes, and Runner wraps the commands that work on one
host. tests/conftest.py offers each as a fixture.
"""

import json
import os
import re
import signal
import socket
import subprocess
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

from outputs import Result

ROOT = Path(__file__).resolve().parents[3]
CASES = ROOT / "tests/cases"
CASE_NAMES = sorted(path.name for path in CASES.iterdir())
GRADMESH = Path(os.environ.get("GRADMESH", ROOT / "build/bin/gradmesh")).resolve()
DOUBLES = ROOT / "build/tests/doubles"
MESHES = ["data=1", "data=3", "model=2", "data=2,model=2"]
# Only a hang should reach a deadline, even on a busy machine.
DEADLINE_SECONDS = int(os.environ.get("GRADMESH_TEST_DEADLINE", "240"))
STACK_DUMP = re.compile(r"Traceback|frame #\d|\*\*\* |terminate called|Check failed|0x[0-9a-f]{8}")


def bound(source, target):
    """Returns a command prefix that bind-mounts `source` at `target` for that command only."""
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    as_root = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *as_root, "--mount", "sh", "-c", script, "sh", source, target]


def assert_mentions(message, *parts):
    missing = [part for part in parts if part not in message]
    assert not missing, f"{missing} not in: {message}"


def wait_for(condition, what, seconds=DEADLINE_SECONDS):
    """Returns the first true value of `condition()`."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"gave up waiting for {what}"
        # Polling competes for the cores with the awaited work, so it slows down over time.
        time.sleep(min(0.02 + waited / 10, 0.2))
    return value


class Process:
    """A running program. Its output goes to files, which a stray child cannot hold open."""

    def __init__(self, command, logs, **options):
        self._stdout, self._stderr = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            # The program gets its own process group, as under a shell, so tests can send Ctrl-C.
            self._child = subprocess.Popen(command, process_group=0, **defaults | options)
        self.pid = self._child.pid

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def returncode(self):
        return self._child.poll()

    def wait(self):
        return self._child.wait(DEADLINE_SECONDS)

    def stop(self, signal_number=signal.SIGTERM):
        self._child.send_signal(signal_number)
        return self.wait()

    def wait_for_log(self, pattern):
        """Waits until standard error matches `pattern`, and returns the match."""

        def search():
            ended = self.returncode is not None
            match = re.search(pattern, self.stderr)
            assert match or not ended, f"ended without logging {pattern!r}:\n{self.stderr}"
            return match

        return wait_for(search, f"the log line {pattern!r}")


def process_identities():
    """Returns a (pid, inode) for each process. The inode tells apart processes that share a pid."""
    with os.scandir("/proc") as entries:
        return {(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()}


def reserved_port():
    """Returns a socket that holds a port of loopback, on which a server can listen and restart.

    While the socket is open, the kernel gives that port to no program that asks for any free one.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Sandbox:
    """Starts programs in a private folder and environment, and tracks all their descendants."""

    def __init__(self, directory, temporary):
        self.directory = directory
        self.temporary = temporary
        self.programs = GRADMESH.parent
        self._marker = uuid.uuid4().hex
        self._numbers = count(1)
        self._older_processes = process_identities()
        self.environment = os.environ | {
            "GRADMESH_CACHE": str(directory / "cache"),
            "GRADMESH_WORKER_CACHE": str(directory / "worker-cache"),
            "GRADMESH_TEST_MARKER": self._marker,
            "TMPDIR": str(temporary),
            "CUDA_VISIBLE_DEVICES": "",
            "XDG_CONFIG_HOME": str(directory / "config"),
            "XDG_STATE_HOME": str(directory / "state"),
        }
        for name in ("COORDINATOR", "CONFIG", "CA", "TOKEN"):
            self.environment.pop(f"GRADMESH_{name}", None)

    def use_gpu_doubles(self, count, memory=80_000_000_000):
        """Makes later programs see `count` GPUs, played by the doubles in tests/doubles."""
        self.programs = DOUBLES
        self.environment |= {
            "LD_LIBRARY_PATH": str(DOUBLES),
            "NVML_DOUBLE_GPUS": ",".join([str(memory)] * count),
        }
        del self.environment["CUDA_VISIBLE_DEVICES"]

    def new_path(self, stem, suffix=""):
        return self.directory / f"{stem}-{next(self._numbers)}{suffix}"

    def job_file(self, job):
        """Returns the path of a job. A dictionary is first written to a file in this folder."""
        if not isinstance(job, dict):
            return job
        path = self.new_path("job", ".json")
        path.write_text(json.dumps(job, indent=1, ensure_ascii=False, default=os.fspath))
        return path

    def start(self, program, *arguments, env=None, shell=(), **options):
        """Returns the running Process. `shell` is a command prefix, as for another host."""
        command = [*shell, self.programs / program, *map(str, arguments)]
        environment = self.environment | {key: str(value) for key, value in (env or {}).items()}
        if str(program).startswith("gradmesh"):
            # The tests start thousands of ranks, and huge pages spare each most of its page faults.
            environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        logs = self.new_path(Path(program).name)
        return Process(command, logs, cwd=self.directory, env=environment, **options)

    def processes(self):
        """Returns {pid: environment} for the live processes that have inherited the marker."""
        found = {}
        for pid, _ in process_identities() - self._older_processes:
            with suppress(OSError):
                if self._marker.encode() in (raw := Path(f"/proc/{pid}/environ").read_bytes()):
                    entries = raw.decode(errors="replace").split("\0")
                    found[pid] = dict(e.partition("=")[::2] for e in entries)
        return found

    def rank_pids(self):
        """Returns {rank: pid} for the ranks that mpirun has started."""
        key = "OMPI_COMM_WORLD_RANK"
        return {int(env[key]): pid for pid, env in self.processes().items() if key in env}

    def assert_no_process_left(self, but=()):
        """Fails if a process outlasts a grace period, except those in `but`, and kills it."""
        deadline = time.monotonic() + 20
        while (left := self.processes().keys() - set(but)) and time.monotonic() < deadline:
            time.sleep(0.02)
        commands = []
        for pid in left:
            with suppress(OSError):
                commands.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "))
                os.kill(pid, signal.SIGKILL)
        assert not commands, f"left behind: {commands}"


class Runner:
    """Runs `gradmesh` on this host. A job is a dictionary or a path; CLI options follow it."""

    def __init__(self, sandbox):
        self.sandbox = sandbox

    def __call__(self, job, *options, expect=0, out=None, env=None):
        """Runs the job to its end, which must come with the exit status `expect`."""
        out = out or self.sandbox.new_path("out")
        process = self.start(job, "--out", out, *options, env=env)
        result = Result(out, process.wait(), process.stdout, process.stderr)
        self.sandbox.assert_no_process_left()
        assert result.returncode == expect, f"exit status {result.returncode}:\n{result.stderr}"
        assert not STACK_DUMP.search(result.stderr), result.stderr
        return result

    def refused(self, job, *options, **settings):
        """Asserts that the job is refused as bad input, and returns the one-line message."""
        result = self(job, *options, expect=2, **settings)
        assert result.stdout == ""
        assert len(result.stderr.splitlines()) == 1, result.stderr
        return result.stderr.strip()

    def check(self, job, *options, expect=0):
        """Returns the finished Process of `gradmesh check`."""
        return self.cli("check", self.sandbox.job_file(job), *options, expect=expect)

    def cli(self, *arguments, expect=0, **settings):
        """Returns the finished Process of any other command."""
        process = self.sandbox.start("gradmesh", *arguments, **settings)
        assert process.wait() == expect, f"exit status {process.returncode}:\n{process.stderr}"
        assert not STACK_DUMP.search(process.stderr), process.stderr
        return process

    def predict(self, model, *options, **settings):
        """Returns the rows that `gradmesh predict` prints for a Result or a folder."""
        process = self.cli("predict", getattr(model, "directory", model), *options, **settings)
        return [json.loads(line) for line in process.stdout.splitlines()]

    def evaluate(self, model, *options):
        folder = getattr(model, "directory", model)
        return json.loads(self.cli("eval", folder, "--json", *options).stdout)

    def start(self, job, *options, **settings):
        """Returns the Process without waiting for it."""
        job_file = self.sandbox.job_file(job)
        return self.sandbox.start("gradmesh", "run", job_file, *options, **settings)
