"""Runs a workload in gradmesh or in a peer. A set-up is one system with one configuration.

Every run is a fresh process. The other benchmarks also use the helpers here to start gradmesh.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np

from bench.workload import Peer, Problem, Size, Workload

ROOT = Path(__file__).resolve().parents[1]
GRADMESH = os.environ.get("GRADMESH", ROOT / "build/bin/gradmesh")
# This is the prefix of the Python environment in which the peers run.
PEERS = Path(os.environ.get("GRADMESH_PEERS", sys.prefix))
CORES = len(os.sched_getaffinity(0))
# A peer runs fewer steps than gradmesh if they would take longer than this.
PEER_SECONDS = 3
DEADLINE_SECONDS = 900
WARM_UP_SHARE = 0.2
# Benchmarks in which the model does not matter use this linear regression.
LINE_JOB = """
data: {train: line.csv, features: {x: {number: {}}, y: {number: {}}}}
model: {layers: [{inputs: x, dense: {units: 1}}]}
losses: [{label: y, loss: mse}]
optimizer: sgd
"""


class BenchmarkError(Exception):
    """A run failed, or did not learn."""


@dataclass(frozen=True)
class Run:
    """The measurements of one run."""

    # `seconds` and `losses` have an item for each step.
    seconds: list[float]
    losses: list[float]
    # The peak memory is summed over all ranks.
    peak_bytes: int = 0
    # This is the mean for one step, on the rank that sends the most.
    bytes_sent: float = 0
    # This share of the steps is not timed.
    warm_up_share: float = WARM_UP_SHARE


@dataclass(frozen=True)
class Setup:
    system: str
    description: str
    run: Callable[[], Run]
    ranks: int = 1


def write_problem(workload: Workload, size: Size, directory: Path) -> Problem:
    """Writes job.json and rows.npz. Shuffling is off, so all systems see the same batches."""
    problem = workload.make(size, directory)
    job = problem.job
    np.savez(directory / "rows.npz", allow_pickle=False, **problem.rows)
    job["data"] = {"train": "rows.npz", "shuffle": False} | job["data"]
    job["train"]["steps"] = size.steps
    job["checkpoint"] = {"enabled": False}
    (directory / "job.json").write_text(json.dumps(job))
    return problem


def write_initial_weights(directory: Path) -> None:
    """Writes gradmesh's initial weights for the peers, by training one step at a rate of 0."""
    still = ["--set=optimizer={sgd: {learning_rate: 0}}", "--set=train.steps=1"]
    # The peers read one file, however large the model is.
    unsharded = f"--set=checkpoint.model_shard_bytes={2**62}"
    with trained(directory / "job.json", *still, unsharded) as out:
        (out / "model.safetensors").rename(directory / "start.safetensors")


def mesh_options(directory: Path, ranks: int, threads: int) -> list[str]:
    axis = "model" if "layout" in json.loads((directory / "job.json").read_text()) else "data"
    return [f"--mesh={axis}={ranks}", f"--set=resources.threads={threads}"]


def own_setup(
    directory: Path, ranks: int, threads: int, *options: str, program: str | Path = GRADMESH
) -> Setup:
    def run() -> Run:
        mesh = mesh_options(directory, ranks, threads)
        with trained(directory / "job.json", *mesh, *options, program=program) as out:
            return read_run(out)

    return Setup("gradmesh", f"ranks={ranks} threads={threads}", run, ranks)


def peer_setup(
    name: str, directory: Path, peer: Peer, threads: int, seconds: int = PEER_SECONDS
) -> Setup:
    ranks, threads = (max(2, CORES), 1) if peer.system == "DDP" else (1, threads)
    arguments = [peer.system, name, str(directory), f"--threads={threads}", f"--ranks={ranks}"]
    arguments += [f"--seconds={seconds}", *["--compiled"] * peer.is_compiled]
    description = f"ranks={ranks} threads={threads}" + " compiled" * peer.is_compiled
    return Setup(peer.system, description, partial(_run_peer, arguments, ranks, directory), ranks)


def setups(name: str, workload: Workload, directory: Path) -> list[Setup]:
    threads = sorted({1 if workload.has_short_steps else CORES, CORES})
    # gradmesh's timed runs include shuffling, although the peers get their batches ready-made. Only
    # rows of uneven length keep their order, so that all systems get the same amount of work.
    shuffle = f"--set=data.shuffle={json.dumps(not workload.is_uneven)}"
    ours = [
        own_setup(directory, *mesh, shuffle)
        for mesh in sorted({(CORES, 1), *((1, each) for each in threads)})
    ]
    seconds = DEADLINE_SECONDS if workload.is_uneven else PEER_SECONDS
    peers = [
        peer_setup(name, directory, peer, each, seconds)
        for peer in workload.peers
        for each in ([CORES] if peer.system in {"DDP", "Keras"} else threads)
    ]
    return [_timed_when_warm(each) if workload.is_uneven else each for each in ours + peers]


def _timed_when_warm(setup: Setup) -> Setup:
    return replace(setup, run=lambda: replace(setup.run(), warm_up_share=0.5))


def cache_in(directory: Path) -> dict[str, str]:
    return os.environ | {"GRADMESH_CACHE": str(directory / "cache")}


def wait_for(condition: Callable[[], object], what: str, pause: float = 0.01) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"gave up waiting for {what}")
        time.sleep(pause)


@contextmanager
def trained(job: Path, *options: str, program: str | Path = GRADMESH) -> Iterator[Path]:
    """Runs the job in gradmesh, and yields its output folder, which is deleted on exit."""
    with TemporaryDirectory(dir=job.parent) as scratch:
        out = Path(scratch, "out")
        process = subprocess.run(
            [program, "run", job, "--out", out, *options],
            env=cache_in(job.parent),
            capture_output=True,
            text=True,
        )
        if process.returncode != 0:
            raise BenchmarkError(f"gradmesh run failed:\n{process.stderr}")
        yield out


def read_run(out: Path) -> Run:
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    steps = [record for record in records if "loss" in record]
    ranks = json.loads((out / "status.json").read_text())["ranks"]
    return Run(
        [step["seconds"] for step in steps],
        [step["loss"] for step in steps],
        sum(int(rank["peak_memory_bytes"]) for rank in ranks),
        max(int(rank.get("bytes_sent", 0)) for rank in ranks) / len(steps),
    )


def _run_peer(arguments: list[str], ranks: int, directory: Path) -> Run:
    (directory / "rendezvous").unlink(missing_ok=True)
    environment = os.environ | {
        "PATH": f"{PEERS}/bin:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "KERAS_BACKEND": "tensorflow",
        "GLOO_SOCKET_IFNAME": "lo",
        # These settings give the peers huge pages, and a heap that keeps all freed memory.
        "THP_MEM_ALLOC_ENABLE": "1",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    }
    command = [str(PEERS / "bin/python"), "-m", "bench.peers", *arguments]
    with ExitStack() as stack:
        errors = stack.enter_context(TemporaryFile("w+"))
        processes = []
        for rank in range(ranks):
            process = subprocess.Popen(
                [*command, f"--rank={rank}"], env=environment, stdout=subprocess.PIPE, stderr=errors
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate()[0] for process in processes]
        if any(process.returncode for process in processes):
            errors.seek(0)
            raise BenchmarkError(f"{arguments[0]} failed:\n{errors.read()[-3000:]}")
    runs = [Run(**json.loads(output.splitlines()[-1])) for output in outputs]
    losses = np.mean([run.losses for run in runs], axis=0).tolist()
    return Run(runs[0].seconds, losses, sum(run.peak_bytes for run in runs))
