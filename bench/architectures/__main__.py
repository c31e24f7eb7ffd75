"""Trains each model type of transformers at a tiny size, and compares it with eager PyTorch.

Each model is exported on 2 short rows, takes 3 steps of SGD on 6 longer rows of uneven lengths, and
is evaluated. Its losses and all its weights must agree with PyTorch's. Nothing is downloaded.

Verdicts are appended to a file. A later run skips the cases in that file, unless they are named or
chosen with --verdict. The exit status is 1 if any model is WRONG.
"""

import argparse
import gc
import logging
import os
import shutil
import sys
import textwrap
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

# huggingface_hub reads this when it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch

from bench.architectures.cases import TASKS, Verdict, all_cases, append_outcome, read_outcomes
from bench.architectures.processes import Limits, run_trials
from bench.architectures.trial import Settings, try_case, warm_up

BUILD = Path(__file__).parents[2] / "build"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench.architectures",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="MODEL_TYPE", help="such as bert; the default is all")
    add("--task", action="append", choices=list(TASKS), help="only this task; may be repeated")
    add(
        "--verdict",
        action="append",
        choices=[each.name.lower() for each in Verdict],
        help="only the cases with this verdict in the file; may be repeated",
    )
    add("--results", type=Path, default=BUILD / "architectures.jsonl", help="%(default)s")
    add("--eager-only", action="store_true", help="build and train the models without gradmesh")
    add("--jobs", type=int, default=1, help="how many models run at once")
    add("--ranks", type=int, default=2)
    add("--layers", type=int, default=1, help="the least number of layers of a model")
    add("--seconds", type=float, default=300, help="the time limit of a model: %(default)s")
    add("--memory", type=float, default=4, help="the limit of a process in GiB: %(default)s")
    add("--verbose", action="store_true", help="show warnings, tracebacks and whole reasons")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {case.model_type for case in all_cases()}:
        parser.error(f"no task has the model type {', '.join(sorted(unknown))}")
    if min(arguments.jobs, arguments.ranks, arguments.layers) < 1:
        parser.error("--jobs, --ranks and --layers must be at least 1")
    program = os.environ.setdefault("GRADMESH", str(BUILD / "bin/gradmesh"))
    if not arguments.eager_only and not shutil.which(program):
        parser.error(f"{program} is missing; run ./dev build, or set GRADMESH")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    outcomes = read_outcomes(arguments.results)
    chosen = [
        case
        for case in all_cases()
        if case.task in (arguments.task or TASKS)
        and (not arguments.names or case.model_type in arguments.names)
    ]
    if arguments.verdict:
        wanted = {Verdict[name.upper()] for name in arguments.verdict}
        pending = [case for case in chosen if case in outcomes and outcomes[case].verdict in wanted]
    else:
        done = {
            case
            for case, outcome in outcomes.items()
            if arguments.eager_only or outcome.verdict != Verdict.UNTRIED
        }
        pending = [case for case in chosen if arguments.names or case not in done]

    if not arguments.verbose:
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
    # OpenMP's threads would not survive a fork.
    torch.set_num_threads(1)
    settings = Settings(arguments.eager_only, arguments.ranks, arguments.layers, arguments.verbose)
    if len(pending) > 1:
        warm_up(settings)
    # A collection in a trial would otherwise walk, and so copy, all memory of the libraries.
    gc.freeze()
    limits = Limits(arguments.jobs, arguments.seconds, arguments.memory)
    for case, outcome in run_trials(partial(try_case, settings), pending, limits):
        append_outcome(arguments.results, case, outcome)
        outcomes[case] = outcome
        reason = outcome.reason if arguments.verbose else textwrap.shorten(outcome.reason, 240)
        columns = f"{case.task:14} {case.model_type:26} {outcome.verdict:16}"
        print(f"{columns} {outcome.seconds:5.1f} s  {reason}", flush=True)

    counts = Counter(outcomes[case].verdict for case in chosen if case in outcomes)
    listed = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    print(f"Of {len(chosen)} cases: {listed or 'none has a verdict'}")
    if compared := counts.total() - counts[Verdict.NOT_RUN] - counts[Verdict.UNTRIED]:
        print(f"{counts[Verdict.RIGHT] / compared:.1%} of the {compared} compared are right")
    return int(counts[Verdict.WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
