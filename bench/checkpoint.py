"""Measures how long a checkpoint stalls training, against a memory copy of the same size, and the
share of the time that saving takes under default settings."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.setups import GRADMESH, BenchmarkError, cache_in, trained, wait_for

WIDTH = 64
TABLE_ROWS = 1_000_000
BATCH_SIZE = 4096
SAVES = 7
# This many steps let one checkpoint finish writing before the next begins.
STEPS_BETWEEN = 6000
SAVE_IN_LOG = re.compile(r"took ([\d.]+) s, of which training waited ([\d.]+) s")


def make_job(folder: Path, table_rows: int) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(table_rows, size=50 * BATCH_SIZE)
    rows = folder / "rows.csv"
    rows.write_text("id,y\n" + "".join(f"{id_},{id_ % 2}\n" for id_ in ids))
    table = {"inputs": "id", "embedding": {"input_dim": table_rows, "output_dim": WIDTH}}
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


def measure_stalls(folder: Path, table_rows: int) -> None:
    job = folder / "job.json"
    job.write_text(json.dumps(make_job(folder, table_rows)))
    with trained(job) as out:
        lines = (out / "metrics.jsonl").read_text().splitlines()
        size = int(json.loads((out / "status.json").read_text())["checkpoints"][0]["bytes"])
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


def measure_share(folder: Path, table_rows: int, intervals: int) -> None:
    """Trains with no `checkpoint` section, and times the intervals that follow the first save."""
    spec = make_job(folder, table_rows)
    del spec["checkpoint"]
    spec["train"]["steps"] = 10**9
    job, out = folder / "endless.json", folder / "endless"
    job.write_text(json.dumps(spec))
    command = [str(GRADMESH), "run", str(job), "--out", str(out)]
    errors = folder / "errors"
    ends: list[float] = []
    saves: list[tuple[str, str]] = []

    def has_saved_again() -> bool:
        if process.poll() is not None:
            raise BenchmarkError(f"gradmesh run failed:\n{errors.read_text()}")
        logs = "".join(log.read_text() for log in out.glob("attempts/*/rank-0.log"))
        saves[:] = SAVE_IN_LOG.findall(logs)
        return len(saves) > len(ends)

    with (
        errors.open("w") as log,
        subprocess.Popen(command, env=cache_in(folder), stdout=log, stderr=log) as process,
    ):
        try:
            while len(ends) <= intervals:
                wait_for(has_saved_again, "a checkpoint", pause=0.1)
                ends.append(time.monotonic())
        finally:
            process.terminate()
    elapsed = ends[-1] - ends[0]
    cost, stall = np.array(saves[1:], float).sum(axis=0)
    print(
        f"by default, a save of {cost / intervals:.2f} s every {elapsed / intervals:.0f} s: "
        f"saving takes {cost / elapsed:.2%} of the time, and stalls {stall / elapsed:.2%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["stalls", "share"], help="takes one measurement")
    parser.add_argument("--table-rows", type=int, default=TABLE_ROWS, help="512 bytes each")
    parser.add_argument("--intervals", type=int, default=4, help="how many to time for the share")
    options = parser.parse_args()
    with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
        try:
            if options.only != "share":
                measure_stalls(Path(directory), options.table_rows)
            if options.only != "stalls":
                measure_share(Path(directory), options.table_rows, options.intervals)
        except BenchmarkError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
