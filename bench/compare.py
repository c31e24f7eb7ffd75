"""Times set-ups against each other, and reports the result."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from bench.setups import BenchmarkError, Run, Setup

WARM_UP_SHARE = 0.2
# To count as falling, the loss must end below this share of the first step's.
FALLEN_SHARE = 0.9


def measure(setups: Sequence[Setup], repeats: int) -> dict[Setup, list[Run]]:
    """The set-ups take turns, so that a slow spell of the machine hits them all."""
    runs: dict[Setup, list[Run]] = {setup: [] for setup in setups}
    for _ in range(repeats):
        for setup in setups:
            run = setup.run()
            if not _final_loss(run) < FALLEN_SHARE * run.losses[0]:
                raise BenchmarkError(
                    f"the loss of {setup.system} ({setup.description}) did not fall: "
                    f"it went from {run.losses[0]:.4f} to {_final_loss(run):.4f}"
                )
            runs[setup].append(run)
    return runs


def report(runs: Mapping[Setup, Sequence[Run]]) -> Iterator[str]:
    """Gives medians over the repeats, with their ranges. Each side counts with its best set-up."""
    times = {setup: [_step_milliseconds(run) for run in runs[setup]] for setup in runs}
    for setup, (run, *_) in runs.items():
        yield (
            f"{setup.system:<16} {setup.description:<19} {with_range(times[setup])} ms a step, "
            f"loss {run.losses[0]:.3f} -> {_final_loss(run):.3f}"
        )
    best: dict[str, list[float]] = {}
    for setup, each in times.items():
        best[setup.system] = min(best.get(setup.system, each), each, key=median)
    ours = best.pop("gradmesh")
    for peer, each in best.items():
        ratios = [theirs / mine for theirs, mine in zip(each, ours, strict=True)]
        yield f"gradmesh is {with_range(ratios)} times as fast as {peer}"


def _step_milliseconds(run: Run) -> float:
    return 1000 * fmean(run.seconds[int(WARM_UP_SHARE * len(run.seconds)) :])


def _final_loss(run: Run) -> float:
    return fmean(run.losses[-max(1, len(run.losses) // 10) :])


def with_range(values: Sequence[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
