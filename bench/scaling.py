"""Measures how step time and memory scale with ranks, hosts and the size of an embedding table."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.compare import measure, milliseconds, ratios, with_range
from bench.hosts import can_make_hosts, on_two_hosts
from bench.setups import BenchmarkError, Run, Setup, own_setup, trained, write_problem
from bench.workload import Size
from bench.workloads import WORKLOADS
from bench.workloads.wide import INPUTS, UNITS

FULL_INPUTS = 5_138_741
ALLOWED_SHARE = 1.15


@contextmanager
def written(name: str, steps: int | None = None, scale: float = 1) -> Iterator[Path]:
    with TemporaryDirectory(prefix="gradmesh-bench-") as folder:
        write_problem(WORKLOADS[name], Size(steps or WORKLOADS[name].steps, scale), Path(folder))
        yield Path(folder)


def ranks(repeats: int) -> None:
    with written("seq2seq", steps=12) as folder, ThreadPoolExecutor(2) as pool:
        one, two = own_setup(folder, 1, 1), own_setup(folder, 2, 1)

        def side_by_side() -> Run:
            first, second = pool.map(lambda _: one.run(), range(2))
            # The two jobs complete two steps in the mean of their step times.
            seconds = [(a + b) / 4 for a, b in zip(first.seconds, second.seconds, strict=True)]
            return Run(seconds, first.losses)

        apart = Setup("gradmesh", "two jobs", side_by_side)
        runs = measure([one, two, apart], repeats)
    print(
        f"seq2seq on two ranks is {with_range(ratios(runs[one], runs[two]))} times as fast as on "
        f"one; two jobs at once reach {with_range(ratios(runs[one], runs[apart]))}"
    )


def table(repeats: int) -> None:
    with written("recommender") as small, written("recommender", scale=10) as large:
        first, second = measure(
            [own_setup(each, 1, 1) for each in (small, large)], repeats
        ).values()
    print(
        "with embedding tables of ten times the size, a step takes "
        f"{with_range(ratios(second, first))} times as long"
    )


def memory(_: int) -> None:
    state = FULL_INPUTS * UNITS * 4 * 3
    options = [
        "--mesh=model=2",
        f"--set=resources.host_memory={int(ALLOWED_SHARE * state / 2)}",
        "--set=checkpoint={enabled: true, every_steps: 20, keep: 1}",
    ]
    with (
        written("wide", steps=24, scale=FULL_INPUTS / INPUTS) as folder,
        trained(folder / "job.json", *options) as out,
    ):
        status = json.loads((out / "status.json").read_text())
    peaks = [int(rank["peak_memory_bytes"]) for rank in status["ranks"]]
    print(
        f"wide at full size peaks at {' + '.join(f'{peak / 1e9:.2f}' for peak in peaks)} GB, "
        f"{sum(peaks) / state:.3f} times its weights and optimizer state"
    )


def hosts(repeats: int) -> None:
    if not can_make_hosts():
        print("hosts: skipped, since it needs root and ip")
        return
    for name in WORKLOADS:
        with written(name) as folder:
            setups = [own_setup(folder, 1, 1), own_setup(folder, 2, 1), on_two_hosts(folder)]
            one, near, far = measure(setups, repeats).values()
        print(
            f"{name}: one rank takes {median(milliseconds(one)):.2f} ms; two are "
            f"{with_range(ratios(one, near))} times as fast on one host, and "
            f"{with_range(ratios(one, far))} on two; each sends {far[0].bytes_sent / 1e6:.2f} MB",
            flush=True,
        )


PARTS: dict[str, Callable[[int], None]] = {f.__name__: f for f in (ranks, table, memory, hosts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.parts or PARTS:
        try:
            PARTS[name](options.repeats)
        except BenchmarkError as error:
            sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main()
