"""Compares the planner's estimate of each rank's memory with its measured peak."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.setups import BenchmarkError, trained, write_problem
from bench.workload import Size
from bench.workloads import WORKLOADS

STEPS = 3
BATCH_SIZE = 1024
TABLE_ROWS = 4_000_000
IMAGE_SIDE = 32
GB = 1e9

SCORE = {"dense": {"units": 1}}
CONVOLUTION = {"conv2d": {"filters": 64, "kernel_size": 3, "padding": "same", "activation": "relu"}}
# The jobs' memory is dominated by an embedding table, by replicated weights with their optimizer
# state, and by activations, respectively.
JOBS: dict[str, dict[str, Any]] = {
    "table": {
        "layers": [{"inputs": "id", "embedding": {"input_dim": TABLE_ROWS, "output_dim": 64}}],
        "optimizer": "adagrad",
        "ranks": 1,
    },
    "mlp": {
        "layers": [
            {"inputs": "image", "flatten": {}},
            *[{"dense": {"units": 4096, "activation": "relu"}}] * 8,
        ],
        "optimizer": "adam",
        "ranks": 2,
    },
    "conv": {
        "layers": [
            {"inputs": "image", **CONVOLUTION},
            *[CONVOLUTION] * 3,
            {"global_average_pooling2d": {}},
        ],
        "optimizer": "sgd",
        "ranks": 1,
    },
}


# These workloads have rows of one length, since the estimate assumes that all rows are the longest.
# Each runs at this batch size, at which its activations matter.
EXPORTED = {"decoder-even": 64, "encoder-even": 512, "images": 256}


def write_rows(path: Path) -> None:
    random = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(STEPS * BATCH_SIZE):
            image = random.integers(2, size=(IMAGE_SIDE, IMAGE_SIDE, 1)).tolist()
            row = {"id": int(random.integers(TABLE_ROWS)), "image": image, "y": random.normal()}
            print(json.dumps(row), file=file)


def make_job(rows: Path, layers: list[Any], optimizer: str, ranks: int) -> dict[str, Any]:
    features: dict[str, Any] = {"id": {"id": {}}, "image": {"number": {}}, "y": {"number": {}}}
    return {
        "data": {"train": str(rows), "features": features},
        "model": {"layers": [*layers, SCORE]},
        "losses": [{"label": "y", "loss": "mse"}],
        "optimizer": {optimizer: {}},
        "train": {"batch_size": BATCH_SIZE, "steps": STEPS},
        "resources": {"ranks": ranks},
    }


def report(name: str, status: dict[str, Any]) -> None:
    for number, rank in enumerate(status["ranks"]):
        estimate = int(status["estimate"]["ranks"][number]["total"])
        measured = int(rank["peak_memory_bytes"]) - int(rank["idle_memory_bytes"])
        print(
            f"{name:<12} rank {number}: estimated {estimate / GB:.2f} GB, "
            f"measured {measured / GB:.2f} GB above idle, ratio {estimate / measured:.2f}",
            flush=True,
        )


def measure(name: str, job: Path, *options: str) -> None:
    try:
        with trained(job, *options) as out:
            report(name, json.loads((out / "status.json").read_text()))
    except BenchmarkError as error:
        sys.exit(f"{name}: {error}")


def main() -> None:
    with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
        rows, job = Path(directory, "rows.jsonl"), Path(directory, "job.json")
        write_rows(rows)
        for name, settings in JOBS.items():
            job.write_text(json.dumps(make_job(rows, **settings)))
            measure(name, job)
    for name, batch_size in EXPORTED.items():
        with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
            write_problem(WORKLOADS[name], Size(steps=32), Path(directory))
            options = [f"--set=train.batch_size={batch_size}", f"--set=train.steps={STEPS}"]
            measure(name, Path(directory, "job.json"), *options)


if __name__ == "__main__":
    main()
