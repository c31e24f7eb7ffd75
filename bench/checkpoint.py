"""Measures how long a checkpoint stalls training, against a memory copy of the same size."""

import json
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.setups import BenchmarkError, trained

WIDTH = 64
TABLE_ROWS = 1_000_000
BATCH_SIZE = 4096
SAVES = 7
# This many steps let one checkpoint finish writing before the next begins.
STEPS_BETWEEN = 6000


def make_job(folder: Path) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(TABLE_ROWS, size=50 * BATCH_SIZE)
    rows = folder / "rows.csv"
    rows.write_text("id,y\n" + "".join(f"{id_},{id_ % 2}\n" for id_ in ids))
    table = {"inputs": "id", "embedding": {"input_dim": TABLE_ROWS, "output_dim": WIDTH}}
    return {
        "data": {"train": str(rows), "features": {"id": {"id": {}}, "y": {"number": {}}}},
        "model": {"layers": [table, {"dense": {"units": 1}}]},
        "losses": [{"label": "y", "loss": "mse"}],
        "optimizer": {"adagrad": {}},
        "train": {"batch_size": BATCH_SIZE, "steps": SAVES * STEPS_BETWEEN + 1},
        "checkpoint": {"every_steps": STEPS_BETWEEN, "keep": 1},
        "resources": {"threads": 1},
    }


def copy_seconds(size: int) -> float:
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    times = []
    for _ in range(SAVES):
        start = time.perf_counter()
        np.copyto(target, source)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
        job = Path(directory, "job.json")
        job.write_text(json.dumps(make_job(job.parent)))
        try:
            with trained(job) as out:
                lines = (out / "metrics.jsonl").read_text().splitlines()
                size = int(json.loads((out / "status.json").read_text())["checkpoints"][0]["bytes"])
        except BenchmarkError as error:
            sys.exit(str(error))
    seconds = [json.loads(line)["seconds"] for line in lines]
    step = statistics.median(seconds)
    # A step is timed from the end of the previous one, so the step after a save includes the stall.
    first, *stalls = (1e3 * (time - step) for time in seconds[STEPS_BETWEEN::STEPS_BETWEEN])
    stall, copy = statistics.median(stalls), 1e3 * copy_seconds(size)
    print(f"state {size / 1e6:.0f} MB, step {1e3 * step:.2f} ms, memory copy {copy:.1f} ms")
    print(
        f"first stall {first:.0f} ms; then {stall:.1f} ms ({min(stalls):.1f} to {max(stalls):.1f})"
    )
    print(f"the median stall is {stall / copy:.2f} copies; the aim is at most 1.5 and 20 ms")


if __name__ == "__main__":
    main()
