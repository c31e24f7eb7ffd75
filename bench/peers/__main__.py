"""Trains one workload in one peer, and prints the time and the loss of each step as JSON."""

import argparse
import json
import re
import time
from pathlib import Path

from bench.peers.case import Case, Step
from bench.workload import BY_HAND

# The first steps compile and allocate. The last of them is timed to decide how many more to run.
FIRST_STEPS = 3
LEAST_STEPS = 5


def build(system: str, case: Case) -> Step:
    """Returns the step function. Imports only one framework, so the other uses no resources."""
    if system == "Keras":
        from bench.peers.in_keras import keras_step

        return keras_step(case)
    import torch

    from bench.peers import by_hand, exported, in_pytorch

    torch.set_num_threads(case.threads)
    torch.set_flush_denormal(True)
    if (case.directory / "model.json").exists():
        return exported.exported_step(system, case)
    if system == "FBGEMM":
        return by_hand.fused_tables_step(case)
    return by_hand.STEPS[case.workload](case) if system == BY_HAND else in_pytorch.step_of(case)


def agreed(case: Case, steps: int) -> int:
    """Returns rank 0's number of steps on every rank."""
    if case.ranks == 1:
        return steps
    from torch import distributed

    choice = [steps]
    distributed.broadcast_object_list(choice)
    return choice[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("system", "workload", "directory"):
        parser.add_argument(name)
    parser.add_argument("--compiled", action="store_true")
    for name in ("--threads", "--rank", "--ranks", "--seconds"):
        parser.add_argument(name, type=int, required=True)
    options = parser.parse_args()
    case = Case(
        options.workload,
        Path(options.directory),
        options.compiled,
        options.threads,
        options.rank,
        options.ranks,
    )
    step, steps = build(options.system, case), case.job["train"]["steps"]
    seconds: list[float] = []
    losses: list[float] = []
    while len(losses) < steps:
        start = time.perf_counter()
        losses.append(step(len(losses)))
        seconds.append(time.perf_counter() - start)
        if len(losses) == FIRST_STEPS:
            steps = agreed(case, min(steps, max(LEAST_STEPS, int(options.seconds / seconds[-1]))))
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"seconds": seconds, "losses": losses, "peak_bytes": 1024 * int(kilobytes)}))


if __name__ == "__main__":
    main()
