"""Helpers for the tests of checkpoints and recovery: a job, checks of it, and fault injection."""

import json
import os
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from harness import DOUBLES, wait_for
from inputs import write_jsonl
from jobs import BY_COLUMNS, BY_ROWS, ID, NUMBER, layer, loss, make_job, reuse, split

ENDLESS = 10**9
QUICK_TO_NOTICE = {"hang_timeout": 3}


def sturdy_job(folder, steps=ENDLESS, **sections):
    """Returns a job with all the state that a resume must restore.

    The job has shuffling, dropout, a learning-rate schedule, Adam and a shared embedding table, and
    is sharded over two ranks. `sections` are merged into the sections of the same name.
    """
    path = folder / "pairs.jsonl"
    if not path.exists():
        random = np.random.default_rng(0)
        left, right = random.integers(50, size=(2, 203))
        write_jsonl(path, {"left": left, "right": right, "y": np.sin(left - right / 2)})
    job = make_job(
        {"left": ID, "right": ID, "y": NUMBER},
        [
            layer("embedding", "table", "left", input_dim=50, output_dim=8),
            reuse("table", "again", "right"),
            layer("concatenate", "both", "table", "again"),
            layer("dense", "hidden", "both", units=16, activation="tanh"),
            layer("dropout", "drop", "hidden", rate=0.2),
            layer("dense", "out", "drop", units=1),
        ],
        [loss("mse", "out", metrics=["rmse"])],
        data={"train": path, "eval": path, "shuffle": True},
        optimizer={
            "adam": {"learning_rate": 0.003},
            "schedule": {"exponential_decay": {"decay_steps": 1000, "decay_rate": 0.9}},
        },
        train={"batch_size": 24, "steps": steps},
        eval={"every_steps": 50, "batch_size": 203},
        checkpoint={"every_steps": 100, "on_best": False},
        layout=split({"table/embeddings": BY_ROWS, "hidden/kernel": BY_COLUMNS}),
        resources={"ranks": 2, "threads": 1},
    )
    return job | {name: job.get(name, {}) | values for name, values in sections.items()}


def with_steps(job, steps):
    return job | {"train": job["train"] | {"steps": steps}}


def timeless(records):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in records]


def assert_same_bits(got, want):
    assert timeless(got.records) == timeless(want.records)
    assert got.model_path.read_bytes() == want.model_path.read_bytes()


def checkpoint_steps(output):
    names = (path.name for path in (output.directory / "checkpoints").glob("step-*"))
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d+)", name)))


def checkpoint_folder(output, step):
    return output.directory / "checkpoints" / f"step-{step:09d}"


def manifest(output, step):
    return json.loads((checkpoint_folder(output, step) / "manifest.json").read_text())["manifest"]


def history(output):
    return (output.directory / "job.log").read_text()


def assert_attempts_start_from_the_newest_commit(output):
    """Checks the job's log, and returns the step from which each attempt started."""
    newest, starts = 0, []
    events = (
        r"(?:committed the checkpoint of|is damaged, so the job goes on from) step (\d+)"
        r"|running: training (?=.*attempts/(\d+)).*? at step (\d+) of "
    )
    for committed, attempt, start in re.findall(events, history(output)):
        if committed:
            newest = int(committed)
            continue
        # A coordinator may be killed between a commit and its line in the log.
        assert int(start) >= newest
        starts.append(int(start))
        for log in output.directory.glob(f"attempts/{attempt}/rank-*.log"):
            assert set(re.findall(r"starting after step (\d+)", log.read_text())) <= {start}
    return starts


class Training:
    """Submits a job to a cluster, and follows it while a test injects faults."""

    def __init__(self, cluster, job):
        self.cluster, self.job = cluster, job
        self.id = cluster.submit(job)

    @property
    def output(self):
        return self.cluster.output(self.id)

    @property
    def status(self):
        status = self.cluster.status(self.id)
        assert status["state"] not in {"FAILED", "CANCELLED"}, status["reason"]
        return status

    @property
    def step(self):
        return int(self.status.get("progress", {}).get("last_step", {}).get("step", 0))

    def await_checkpoint(self):
        wait_for(lambda: self.status.get("checkpoints"), "a checkpoint")
        return self

    def await_steps(self, count=150):
        goal = self.step + count
        wait_for(lambda: self.step >= goal, f"step {goal}")

    def await_warning(self, text):
        def matching():
            return [warning for warning in self.status.get("warnings", []) if text in warning]

        return wait_for(matching, f"the warning {text!r}")[0]

    def await_restart(self, number=1):
        """Waits until the job trains again after restart `number`, and returns the cause."""
        wait_for(lambda: self.status.get("restarts", 0) >= number, f"restart {number}")
        self.await_ranks(None)
        return [warning for warning in self.status["warnings"] if "has failed" in warning][-1]

    def await_ranks(self, count):
        def is_running():
            status = self.status
            return status["state"] == "RUNNING" and count in {None, len(status["workers"])}

        wait_for(is_running, f"the job to run on {count} ranks")
        self.await_steps(10)

    def signal_rank(self, rank, signal_number=signal.SIGKILL):
        pid = self.cluster.sandbox.rank_pids()[rank]
        os.kill(pid, signal_number)
        return pid

    def resume_briefly(self):
        """Stops the job, resumes it as a new job for a few more steps, and returns the new id."""
        self.cluster.cli("pause", self.id)
        self.cluster.cancel(self.id)
        last = int(self.cluster.status(self.id)["checkpoints"][-1]["step"])
        steps = f"train.steps={last + 7}"
        resumed = self.cluster.cli("submit", "--resume", self.id, "--set", steps, "--wait")
        return int(resumed.stdout.split()[0])

    def finish(self):
        return self.cluster.output(self.resume_briefly())

    def assert_ends_as_if_undisturbed(self):
        ended = self.finish()
        assert_attempts_start_from_the_newest_commit(self.output)
        calm = with_steps(self.job, len(ended.steps))
        calm |= {"recovery": {}, "checkpoint": {"enabled": False}}
        assert_same_bits(ended, self.cluster.output(self.cluster.submit(calm, "--wait")))
        return ended


class Injector:
    """Injects faults into programs that start later; see tests/doubles/fault_injector.cc."""

    def __init__(self, sandbox, nfs=None):
        """With `nfs`, each process acts as a host of its own that has this folder from NFS."""
        self.directory = sandbox.new_path("faults")
        self.directory.mkdir()
        sandbox.environment |= {
            "LD_PRELOAD": str(DOUBLES / "libfault_injector.so"),
            "FAULT_DIRECTORY": str(self.directory),
        }
        if nfs:
            sandbox.environment["NFS_DIRECTORY"] = str(nfs)

    def arm(self, call, action, process, place=""):
        (self.directory / f"{call}.fired").unlink(missing_ok=True)
        draft = self.directory / "draft"
        draft.write_text(f"{action}\n{process}\n{place}\n")
        draft.rename(self.directory / call)

    def disarm(self, call):
        (self.directory / call).unlink()

    def struck(self, call):
        """Returns the pid of the affected process for each time that the fault has fired."""
        path = self.directory / f"{call}.fired"
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def nfs_writes(self):
        """Returns the pid and the path of each write to the folder `nfs`."""
        lines = (self.directory / "writers").read_text().splitlines()
        return [(int(pid), Path(path)) for pid, path in (line.split(" ", 1) for line in lines)]

    def await_strike(self, call):
        return wait_for(lambda: self.struck(call), f"a strike in {call}")[0]

    def hold_save(self, step):
        """Makes each rank's save of a step hang; see `between_saves`."""
        self.arm("fsync", "hang", "--rank", f"step-{step:09d}/rank-")

    @contextmanager
    def between_saves(self, output, committed, ranks):
        """Waits for a commit and for the held save, which goes on at the end of the block.

        No process is then about to make a folder, which would bring back one that a test moves.
        """
        wait_for(lambda: len(set(self.struck("fsync"))) == ranks, "the held save")
        wait_for(lambda: f"checkpoint of step {committed}\n" in history(output), "the commit")
        yield
        self.disarm("fsync")
