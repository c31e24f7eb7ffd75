"""Runs the real programs as a user would, and reads back what they wrote.

A Sandbox starts programs and tracks their processes. Runner wraps the commands that work on one
host, and Cluster wraps a coordinator with its workers. tests/conftest.py offers each as a fixture.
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
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parents[3]
CASES = ROOT / "tests/cases"
CASE_NAMES = sorted(path.name for path in CASES.iterdir())
GRADMESH = Path(os.environ.get("GRADMESH", ROOT / "build/bin/gradmesh")).resolve()
DOUBLES = ROOT / "build/tests/doubles"
TOLERANCE = 5e-5
# The distance between 1 and the next number of each type.
SPACING = {"mixed_bfloat16": 2**-7, "mixed_float16": 2**-10}
# Over a run, rounding also flips ReLUs and the choices of pooling. In `conv`, Keras's own mixed
# precision strays from its float32 by 1.2% and 0.7%.
DRIFT = {"mixed_bfloat16": 2**-5, "mixed_float16": 2**-6}
MESHES = ["data=1", "data=3", "model=2", "data=2,model=2"]
# Only a hang should reach a deadline, even on a busy machine.
DEADLINE_SECONDS = int(os.environ.get("GRADMESH_TEST_DEADLINE", "240"))
STACK_DUMP = re.compile(r"Traceback|frame #\d|\*\*\* |terminate called|Check failed|0x[0-9a-f]{8}")


def bound(source, target):
    """Returns a command prefix that bind-mounts `source` at `target` for that command only."""
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    as_root = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *as_root, "--mount", "sh", "-c", script, "sh", source, target]


def write_csv(path, columns, delimiter=",", header=True):
    """Writes {name: values} as a CSV file. Cells are never quoted."""
    rows = [list(columns)] * header + list(zip(*columns.values(), strict=True))
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    return path


def write_jsonl(path, columns):
    """Writes {name: values} as one JSON object per row. Values may be NumPy arrays."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    path.write_text("".join(json.dumps(row, default=lambda a: a.tolist()) + "\n" for row in rows))
    return path


def write_safetensors(path, tensors):
    save_file({name: np.array(t, np.float32, order="C") for name, t in tensors.items()}, path)
    return path


def recorded_answers(case):
    answers = json.loads((CASES / case / "expected.json").read_text())
    weights = load_file(CASES / case / "expected.safetensors")
    return SimpleNamespace(losses=answers["loss"], evaluation=answers["eval"], weights=weights)


def distance(got, want):
    """Returns the largest error: absolute below 1, relative above, infinite if not comparable."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    if got.shape != want.shape or not (np.isfinite(got).all() and np.isfinite(want).all()):
        return np.inf
    return np.max(np.abs(got - want) / np.maximum(1, np.abs(want)), initial=0)


def assert_close(got, want, tolerance=TOLERANCE, what="value"):
    """Compares numbers, arrays, or dictionaries of them with the same keys."""
    if isinstance(want, dict):
        assert sorted(got) == sorted(want), what
        for name in want:
            assert_close(got[name], want[name], tolerance, f"{what} {name}")
    else:
        off = distance(got, want)
        assert off <= tolerance, f"{what} is off by {off:.1e}:\n got {got}\nwant {want}"


def assert_same_training(got, want):
    """Compares two objects that have `losses`, a last `evaluation` and `weights`."""
    assert_close(got.losses, want.losses, what="losses")
    assert_close(got.evaluation, want.evaluation, what="evaluation")
    assert_close(got.weights, want.weights, what="weights")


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


@dataclass
class Output:
    """A job's output folder. Records are read on each access, so the job may still be running."""

    directory: Path

    @property
    def records(self):
        path = self.directory / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def steps(self):
        return [record for record in self.records if "loss" in record]

    @property
    def losses(self):
        return [step["loss"] for step in self.steps]

    @property
    def evals(self):
        return [record["eval"] for record in self.records if "eval" in record]

    @property
    def evaluation(self):
        """The metrics of the last evaluation, or an empty dictionary if there was none."""
        return (self.evals or [{}])[-1]

    @property
    def model_path(self):
        return self.directory / "model.safetensors"

    @cached_property
    def weights(self):
        return load_file(self.model_path)

    @cached_property
    def status(self):
        """The v1.Job message. As in all proto JSON, 64-bit integers are strings."""
        return json.loads((self.directory / "status.json").read_text())

    @property
    def rows_by_rank(self):
        return [int(rank.get("rows", 0)) for rank in self.status["ranks"]]

    @property
    def bytes_sent_by_rank(self):
        return [int(rank.get("bytes_sent", 0)) for rank in self.status["ranks"]]

    @property
    def uses(self):
        """Maps each variable to its use in the plan: REPLICA, ROUTE, GATHER or TENSOR_PARALLEL."""
        return {variable["name"]: variable["use"] for variable in self.status["plan"]["variables"]}

    def shards(self, variable):
        """Returns the (offset, shape) of each rank's shard of the variable."""
        return [
            tuple(tuple(map(int, shard[key])) for key in ("offset", "shape"))
            for rank in self.status["ranks"]
            for shard in rank["shards"]
            if shard["variable"] == variable
        ]


@dataclass
class Result(Output):
    """A finished `gradmesh run`."""

    returncode: int
    stdout: str
    stderr: str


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


class Cluster:
    """A coordinator on free loopback ports, with its workers and a CLI that calls it."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.storage = sandbox.directory / "storage"
        self._port = reserved_port()
        self.address = f"127.0.0.1:{self._port.getsockname()[1]}"
        self.workers = {}
        self.coordinator = None
        # This command prefix puts the coordinator and the CLI on another host.
        self.shell = ()
        # The folder that `gradmesh init` has filled, if the cluster has TLS and tokens.
        self.secrets = None

    def secure(self, *options):
        """Turns on TLS and tokens, before `start`. By default the CLI is the administrator."""
        self.secrets = self.sandbox.directory / "secrets"
        host = self.address.rpartition(":")[0]
        init = ["init", self.secrets, "--host", host, "--storage", self.storage, *options]
        process = self.sandbox.start("gradmesh", *init)
        assert process.wait() == 0, process.stderr
        return self

    def add_user(self, name, *options):
        """Creates an account, and returns the environment in which the CLI acts as it."""
        self.cli("account", name, *options)
        self.cli("token", name, "--out", self.secrets / name)
        return {"GRADMESH_CONFIG": self.secrets / name / "client.toml"}

    def _config(self, folder, name):
        return ("--config", self.secrets / folder / f"{name}.toml") if self.secrets else ()

    def start(self, workers=2, slots=1, options=()):
        """Starts the coordinator with `options`, and workers named worker-0, worker-1, ..."""
        self.start_coordinator(*options)
        for number in range(workers):
            self.add_worker(f"worker-{number}", slots)
        return self

    def start_coordinator(self, *options):
        """Starts the coordinator. A restart keeps the address and the storage."""
        self.coordinator = self.sandbox.start(
            "gradmesh-coordinator",
            *("--storage", self.storage, "--listen", self.address),
            *("--metrics-listen", "127.0.0.1:0", *options),
            *self._config("coordinator", "coordinator"),
            shell=self.shell,
        )
        self.address = self.coordinator.wait_for_log(r"listening on (\S+:\d+)\s")[1]
        self.metrics_address = self.coordinator.wait_for_log(r"serving metrics on (\S+:\d+)\s")[1]

    def add_worker(self, name, slots=1, options=(), shell=()):
        self.workers[name] = self.sandbox.start(
            "gradmesh-worker",
            *("--coordinator", self.address, "--name", name),
            *("--threads-per-slot", 1, "--metrics-listen", "127.0.0.1:0"),
            *self._config("worker", "worker"),
            *(("--slots", slots) if slots else ()),
            *options,
            shell=shell,
        )
        wait_for(lambda: name in self.listed_workers(), f"{name} to join")

    def cli(self, *arguments, expect=0, env=None):
        """Returns the finished Process of one `gradmesh` command."""
        process = self.start_cli(*arguments, env=env)
        assert process.wait() == expect, f"exit status {process.returncode}:\n{process.stderr}"
        assert not STACK_DUMP.search(process.stderr), process.stderr
        return process

    def start_cli(self, *arguments, env=None):
        admin = {"GRADMESH_CONFIG": self.secrets / "admin/client.toml"} if self.secrets else {}
        env = {"GRADMESH_COORDINATOR": self.address} | admin | (env or {})
        return self.sandbox.start("gradmesh", *arguments, env=env, shell=self.shell)

    def submit(self, job, *options, **settings):
        """Submits a job, and returns its id."""
        process = self.cli("submit", self.sandbox.job_file(job), *options, **settings)
        return int(process.stdout.split()[0])

    def cancel(self, job_id):
        """Cancels a job. The request is repeated while a busy disk keeps it from being stored."""

        def is_stored():
            process = self.start_cli("cancel", job_id)
            assert process.wait() == 0 or "not stored yet" in process.stderr, process.stderr
            return process.returncode == 0

        wait_for(is_stored, "the cancel to be stored")

    def status(self, job_id):
        return json.loads(self.cli("status", job_id, "--json").stdout)

    def listed_workers(self):
        listing = json.loads(self.cli("workers", "--json").stdout)
        return {worker["name"]: worker for worker in listing.get("workers", [])}

    def output(self, job_id):
        return Output(self.storage / "jobs" / str(job_id))

    def wait_for_state(self, job_id, state):
        """Returns the job's status once it has `state`. Fails at once if it ends otherwise."""

        def reached():
            job = self.status(job_id)
            assert job["state"] in {state, "QUEUED", "PREPARING", "RUNNING"}, job
            return job["state"] == state and job

        return wait_for(reached, f"job {job_id} to be {state}")

    def wait_for_reason(self, job_id, text):
        wait_for(lambda: text in self.status(job_id).get("reason", ""), f"the reason {text!r}")

    def wait_for_step(self, job_id):
        """Waits for the job's first step. Fails at once if the job ends instead."""

        def has_stepped():
            return self.wait_for_state(job_id, "RUNNING") and self.output(job_id).steps

        wait_for(has_stepped, f"the first step of job {job_id}")

    def assert_only_daemons_left(self):
        self.sandbox.assert_no_process_left(but=[daemon.pid for daemon in self._daemons()])

    def stop(self):
        statuses = [(daemon.stop(), daemon.stderr) for daemon in self._daemons()]
        assert all(status == 0 for status, _ in statuses), statuses

    def __del__(self):
        self._port.close()

    def _daemons(self):
        daemons = [*self.workers.values(), self.coordinator]
        return [daemon for daemon in daemons if daemon and daemon.returncode is None]
