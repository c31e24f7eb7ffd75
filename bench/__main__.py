"""Compares the time of a training step in gradmesh and in its peers, on this machine's cores."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.agreement import check_agreement
from bench.chart import draw
from bench.compare import describe, finalists, matches, measure, milliseconds, ratios, verdict
from bench.machine import Machine, measure_machine
from bench.setups import CORES, BenchmarkError, setups, write_initial_weights, write_problem
from bench.workload import Size, Workload
from bench.workloads import WORKLOADS

SYSTEMS = sorted({peer.system for workload in WORKLOADS.values() for peer in workload.peers})
WITHOUT_AVX512 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def compare(
    name: str, workload: Workload, size: Size, repeats: int, machine: Machine
) -> tuple[str, list[float]]:
    """Benchmarks one workload. Returns the fastest peer, and gradmesh's speed-up in each repeat."""
    with TemporaryDirectory(prefix="gradmesh-bench-") as folder:
        difference = check_agreement(name, workload, Path(folder))
    print(f"{name}: on a small size, all losses agree within {difference:.0e}", flush=True)
    with TemporaryDirectory(prefix="gradmesh-bench-") as folder:
        problem = write_problem(workload, size, Path(folder))
        write_initial_weights(Path(folder))
        trials = measure(setups(name, workload, Path(folder)), repeats=1)
        print("  Each set-up once:", *describe(trials), sep="\n    ", flush=True)
        # The trial runs only select the set-ups. They are not reported, so a lucky one cannot
        # count.
        with_ddp = problem.table_bytes > 0
        runs = measure(finalists(trials, with_ddp), repeats)
    pairs = matches(runs, with_ddp)
    print("  The best set-ups, interleaved:", *describe(runs), sep="\n    ")
    for pair in pairs:
        print(f"  {verdict(runs, *pair)}")
    own, peer = pairs[0]
    if least := machine.roofline_milliseconds(problem):
        share = least / median(milliseconds(runs[own]))
        print(
            f"  Roofline: matrix products or embedding table traffic alone take {least:.2f} ms, "
            f"{share:.0%} of a step"
        )
    sys.stdout.flush()
    return peer.system, ratios(runs[peer], runs[own])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: all")
    parser.add_argument("--peer", action="append", choices=SYSTEMS, help="default: all")
    parser.add_argument("--steps", type=int, help="steps in each run (default: per workload)")
    parser.add_argument(
        "--repeats",
        type=int,
        default=3,
        help="timed runs of the best set-ups (default: %(default)s)",
    )
    parser.add_argument(
        "--scale", type=float, default=1, help="a factor for the rows of the embedding tables"
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    parser.add_argument("--avx2", action="store_true", help="keep all systems from using AVX-512")
    options = parser.parse_args()
    if options.avx2:
        os.environ |= WITHOUT_AVX512
    if not (options.repeats > 0 and options.scale > 0):
        parser.error("--repeats and --scale must be above 0")
    if options.steps is not None and options.steps < 5:
        parser.error("--steps must be at least 5")

    machine = measure_machine()
    print(
        f"{CORES} cores: {machine.bytes_per_second / 1e9:.0f} GB/s, "
        f"{machine.flops_per_second / 1e9:.0f} GFLOP/s"
    )
    results = {}
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        peers = tuple(peer for peer in workload.peers if peer.system in (options.peer or SYSTEMS))
        if not peers:
            print(f"{name}: skipped, since it has none of those peers")
            continue
        size = Size(options.steps or workload.steps, options.scale)
        try:
            results[name] = compare(
                name, replace(workload, peers=peers), size, options.repeats, machine
            )
        except BenchmarkError as error:
            sys.exit(f"{name}: {error}")
    if options.chart and results:
        options.chart.write_text(draw(results))


if __name__ == "__main__":
    main()
