"""Compares the planner's estimate of each rank's memory with its measured peak."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.setups import BenchmarkError, trained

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
            f"{name:<6} rank {number}: estimated {estimate / GB:.2f} GB, "
            f"measured {measured / GB:.2f} GB above idle, ratio {estimate / measured:.2f}",
            flush=True,
        )


def main() -> None:
    with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
        rows, job = Path(directory, "rows.jsonl"), Path(directory, "job.json")
        write_rows(rows)
        for name, settings in JOBS.items():
            job.write_text(json.dumps(make_job(rows, **settings)))
            try:
                with trained(job) as out:
                    report(name, json.loads((out / "status.json").read_text()))
            except BenchmarkError as error:
                sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main()
