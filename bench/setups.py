"""The ways to train a workload. Each run of one is a fresh process."""

import json
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bench.workload import Step, Workload

GRADMESH = os.environ.get("GRADMESH", Path(__file__).resolve().parents[1] / "build/bin/gradmesh")


class BenchmarkError(Exception):
    """A run failed, or did not learn."""


@dataclass(frozen=True)
class Run:
    """The wall time and the loss of each step."""

    seconds: list[float]
    losses: list[float]


@dataclass(frozen=True)
class Setup:
    system: str
    description: str
    run: Callable[[], Run]


def setups(workload: Workload, steps: int, cores: int, directory: Path) -> list[Setup]:
    job = directory / "job.json"
    job.write_text(json.dumps(workload.write_job(directory)))
    choices = sorted({1, cores})
    # A rank with one thread leaves a core to the thread that reads its batches.
    ours = [
        Setup(
            "gradmesh",
            f"ranks={ranks} threads={threads}",
            partial(_run_gradmesh, job, ranks, threads),
        )
        for ranks, threads in sorted({(1, 1), (1, cores), (cores, 1)})
    ]
    peers = [
        Setup(name, f"threads={threads}", partial(_run_pytorch, build, steps, threads))
        for name, build in workload.peers().items()
        for threads in choices
    ]
    return ours + peers


@contextmanager
def trained(job: Path, *options: str) -> Iterator[Path]:
    """Runs the job in gradmesh, and lends the folder that it wrote."""
    with TemporaryDirectory(dir=job.parent) as scratch:
        out = Path(scratch, "out")
        process = subprocess.run(
            [GRADMESH, "run", job, "--out", out, *options],
            env=os.environ | {"GRADMESH_CACHE": str(job.parent / "cache")},
            capture_output=True,
            text=True,
        )
        if process.returncode != 0:
            raise BenchmarkError(f"gradmesh run failed:\n{process.stderr}")
        yield out


def _run_gradmesh(job: Path, ranks: int, threads: int) -> Run:
    with trained(job, "--mesh", f"model={ranks}", "--set", f"resources.threads={threads}") as out:
        records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        steps = [record for record in records if "loss" in record]
    return Run([step["seconds"] for step in steps], [step["loss"] for step in steps])


def _run_pytorch(build: Callable[[], Step], steps: int, threads: int) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_train_in_pytorch, build, steps, threads).result()


def _train_in_pytorch(build: Callable[[], Step], steps: int, threads: int) -> Run:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    step = build()
    run = Run([], [])
    for number in range(steps):
        start = time.perf_counter()
        run.losses.append(step(number))
        run.seconds.append(time.perf_counter() - start)
    return run
