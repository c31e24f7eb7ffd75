"""Checks gradmesh on this host's GPU, or on its CPU if it has none, and writes a report."""

import argparse
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from . import host
from .execution import Limits, run_stage
from .ledger import FAILED, NOT_RUN
from .report import Report
from .stages import STAGES, TOTAL_SECONDS


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help="`all` runs all; none lists them"
    )
    parser.add_argument(
        "--report",
        type=Path,
        default=Path(sys.argv[0]).with_name("report"),
        metavar="DIR",
        help="the folder of the report, which is extended (%(default)s)",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="a part of the checks' names")
    parser.add_argument(
        "--patience", type=float, default=1, metavar="FACTOR", help="multiplies the time limits"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in {*STAGES, "all"}]:
        parser.error(f"there is no stage {unknown[0]}; the stages are {', '.join(STAGES)}")
    return options


def main() -> int:
    options = parse_options()
    if not options.stages:
        for stage in STAGES.values():
            print(f"{stage.name:<8} at most {stage.seconds} s: {stage.purpose}")
        return 0

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    deadline = time.monotonic() + TOTAL_SECONDS * options.patience
    names = list(STAGES if "all" in options.stages else dict.fromkeys(options.stages))
    report = Report(options.report, host.facts())
    ended = []
    with suppress(KeyboardInterrupt):
        for stage in (STAGES[name] for name in names):
            seconds = min(stage.seconds * options.patience, deadline - time.monotonic())
            if seconds <= 0:
                break
            limits = Limits(seconds, stage.check_seconds * options.patience, options.only)
            run_stage(stage, limits, report)
            ended.append(stage.name)

    print()
    for name in names:
        if name in ended:
            result = report.stages[name]
            print(f"{name:<8} {result.outcome} on {result.device or 'no device'}: {result.summary}")
        else:
            print(f"{name:<8} {NOT_RUN} to its end")
    print(f"The report is {report.page}.")
    results = [report.stages[name] for name in ended]
    if options.only and not any(options.only in check for each in results for check in each.checks):
        sys.exit(f"no check has {options.only!r} in its name")
    return int(ended != names or any(result.outcome == FAILED for result in results))


sys.exit(main())
