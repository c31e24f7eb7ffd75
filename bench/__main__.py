"""Compares the time of a training step in gradmesh and in PyTorch, on this machine's cores."""

import argparse
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.compare import measure, report
from bench.setups import BenchmarkError, setups
from bench.workload import Size
from bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: all")
    parser.add_argument("--steps", type=int, default=600, help="of each run (%(default)s)")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each set-up (%(default)s)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows of the tables")
    options = parser.parse_args()
    if not all(value > 0 for value in (options.steps, options.repeats, options.scale)):
        parser.error("--steps, --repeats and --scale must be above 0")

    cores = len(os.sched_getaffinity(0))
    size = Size(options.steps, options.scale)
    for name in options.workloads or WORKLOADS:
        print(
            f"{name}: cores={cores} steps={size.steps} scale={size.scale:g} "
            f"repeats={options.repeats}",
            flush=True,
        )
        with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
            candidates = setups(WORKLOADS[name](size), size.steps, cores, Path(directory))
            try:
                runs = measure(candidates, options.repeats)
            except BenchmarkError as error:
                sys.exit(f"{name}: {error}")
        for line in report(runs):
            print(f"  {line}")


if __name__ == "__main__":
    main()
