"""Times gradmesh's preparation of a CSV file at two sizes, against read_csv and factorize."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.compare import with_range
from bench.setups import GRADMESH, BenchmarkError

# Nearly all values occur at either size, so that the vocabularies do not grow with the rows.
CATEGORIES = {"user": 100_000, "item": 20_000, "town": 300}
NUMBERS = ("price", "age", "clicked")
CHUNK_ROWS = 500_000

PANDAS = """
import sys, time, pandas, pyarrow
start = time.perf_counter()
frame = pandas.read_csv(sys.argv[1], engine=sys.argv[2])
sizes = [len(pandas.factorize(frame[name])[1]) for name in sys.argv[3:]]
print(time.perf_counter() - start, *sizes)
"""


@dataclass(frozen=True)
class Measurement:
    """The result of reading one file in one system."""

    seconds: float
    # The peak is summed over the process tree, and excludes memory-mapped files.
    peak_bytes: int
    vocabulary_sizes: list[int]


def write_rows(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(",".join([*CATEGORIES, *NUMBERS]) + "\n")
        for first in range(0, rows, CHUNK_ROWS):
            count = min(CHUNK_ROWS, rows - first)
            columns = {
                name: np.char.add(name[0], random.integers(size, size=count).astype(str))
                for name, size in CATEGORIES.items()
            }
            columns["price"] = random.lognormal(3, 1, count).round(2)
            columns["age"] = random.integers(18, 90, count)
            columns["clicked"] = random.integers(2, size=count)
            cells = (map(str, column.tolist()) for column in columns.values())
            file.writelines(",".join(row) + "\n" for row in zip(*cells, strict=True))


def process_tree(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from process_tree(int(child))


def unmapped_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def watch(command: Sequence[str | Path], cache: Path) -> tuple[str, float, int]:
    """Runs a command, and returns its output, its wall time in seconds and its peak bytes."""
    start, peak = time.perf_counter(), 0
    environment = os.environ | {"GRADMESH_CACHE": str(cache)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True) as process:
        while process.poll() is None:
            with suppress(OSError):
                peak = max(peak, sum(map(unmapped_bytes, process_tree(process.pid))))
            time.sleep(0.03)
        seconds = time.perf_counter() - start
        output = process.communicate()[0]
    if process.returncode != 0:
        raise BenchmarkError(f"{command[0]} failed")
    return output, seconds, peak


def with_gradmesh(path: Path) -> Measurement:
    """Times all of `gradmesh check`, including its daemons' start, hashing and syncing."""
    layers = [{"name": f"{n}s", "inputs": n, "embedding": {"output_dim": 1}} for n in CATEGORIES]
    job = {
        "data": {
            "train": str(path),
            "features": dict.fromkeys(CATEGORIES, "category") | dict.fromkeys(NUMBERS, "number"),
        },
        "model": {"layers": layers},
        "losses": {"label": "clicked", "loss": "mse"},
        "optimizer": "sgd",
    }
    job_file, cache = path.with_suffix(".json"), path.with_name("cache")
    job_file.write_text(json.dumps(job))
    _, seconds, peak = watch([GRADMESH, "check", job_file], cache)
    (file,) = cache.glob("*/vocabularies.json")
    words = json.loads(file.read_text())
    shutil.rmtree(cache)
    return Measurement(seconds, peak, [len(words[name]) - 2 for name in CATEGORIES])


def with_pandas(path: Path, engine: str) -> Measurement:
    """Times pandas, without the start of Python and the imports."""
    output, _, peak = watch([sys.executable, "-c", PANDAS, path, engine, *CATEGORIES], path)
    seconds, *sizes = output.split()
    return Measurement(float(seconds), peak, list(map(int, sizes)))


def ratios(top: Sequence[Measurement], bottom: Sequence[Measurement], field: str) -> str:
    return with_range(
        [getattr(a, field) / getattr(b, field) for a, b in zip(top, bottom, strict=True)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, default=1_000_000, help="the number of rows in the smaller file"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sizes = (options.rows, 10 * options.rows)
    systems: dict[str, Callable[[Path], Measurement]] = {
        "gradmesh": with_gradmesh,
        "pandas": lambda path: with_pandas(path, "c"),
        "pandas with pyarrow": lambda path: with_pandas(path, "pyarrow"),
    }
    found: dict[tuple[str, int], list[Measurement]] = {
        (s, rows): [] for rows in sizes for s in systems
    }
    with TemporaryDirectory() as folder:
        for rows in sizes:
            write_rows(Path(folder, f"{rows}.csv"), rows)
        for _ in range(options.repeats):
            for (system, rows), measurements in found.items():
                measurements.append(systems[system](Path(folder, f"{rows}.csv")))

    for (system, rows), measurements in found.items():
        ours = found["gradmesh", rows]
        if measurements[0].vocabulary_sizes != ours[0].vocabulary_sizes:
            raise BenchmarkError(f"{system} and gradmesh found vocabularies of different sizes")
        print(
            f"{rows:>12,} rows  {system:<20} "
            f"{with_range([each.seconds for each in measurements])} s, "
            f"{max(each.peak_bytes for each in measurements) / 1e6:.0f} MB"
            + (
                ""
                if measurements is ours
                else f"; {ratios(measurements, ours, 'seconds')} times gradmesh's"
            )
        )
    small, large = (found["gradmesh", rows] for rows in sizes)
    print(f"with 10 times the rows, the time grows {ratios(large, small, 'seconds')} times")
    print(f"and the memory {ratios(large, small, 'peak_bytes')} times")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
