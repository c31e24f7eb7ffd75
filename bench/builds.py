"""Times another installation of gradmesh, such as the wheel, against this checkout's build."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.compare import measure, ratios, with_range
from bench.setups import CORES, GRADMESH, LINE_JOB, own_setup, trained, write_problem
from bench.workload import Size
from bench.workloads import WORKLOADS


def step_ratios(name: str, other: Path, repeats: int) -> list[float]:
    workload = WORKLOADS[name]
    threads = 1 if workload.has_short_steps else CORES
    with TemporaryDirectory(prefix="gradmesh-bench-") as folder:
        write_problem(workload, Size(workload.steps), Path(folder))
        own, theirs = (own_setup(Path(folder), 1, threads, program=p) for p in (GRADMESH, other))
        runs = measure([own, theirs], repeats)
    return ratios(runs[theirs], runs[own])


def start_ratios(other: Path, repeats: int) -> list[float]:
    """Returns the other's time over this build's, for a whole one-step run on two ranks."""
    with TemporaryDirectory(prefix="gradmesh-bench-") as folder:
        Path(folder, "line.csv").write_text("x,y\n1,3\n2,5\n")
        job = Path(folder, "job.yaml")
        job.write_text(LINE_JOB)

        def seconds(program: str | Path) -> float:
            start = time.monotonic()
            with trained(job, "--ranks=2", "--set=resources.device=cpu", program=program):
                return time.monotonic() - start

        # The first pair of runs only warms the caches.
        return [seconds(other) / seconds(GRADMESH) for _ in range(repeats + 1)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other installation's gradmesh program")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print("The other's time as a multiple of this build's: median (range)")
    print(f"{'start':<12} {with_range(start_ratios(arguments.other, 3 * arguments.repeats))}")
    for name in arguments.workloads:
        found = step_ratios(name, arguments.other, arguments.repeats)
        print(f"{name:<12} {with_range(found)}", flush=True)


if __name__ == "__main__":
    main()
