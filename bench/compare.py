"""Times set-ups in interleaved runs, picks the pairs to compare, and formats the results."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from bench.setups import BenchmarkError, Run, Setup
from bench.workload import TUNED

LEAST_WARM_UP = 2
# A run counts as learning only if its final loss is below this fraction of its first.
FALLEN_SHARE = 0.9
# A set-up within this factor of its side's best is run again, since it may have been unlucky.
CLOSE_RATIO = 1.3

type Runs = Mapping[Setup, Sequence[Run]]


def measure(setups: Sequence[Setup], repeats: int) -> Runs:
    """Runs each set-up `repeats` times, interleaved so that the machine's noise affects all.

    Raises BenchmarkError if gradmesh's loss does not fall.
    """
    runs: dict[Setup, list[Run]] = {setup: [] for setup in setups}
    for _ in range(repeats):
        for setup in setups:
            run = setup.run()
            if setup.system == "gradmesh" and not _final_loss(run) < FALLEN_SHARE * run.losses[0]:
                raise BenchmarkError(
                    f"the loss of {setup.system} ({setup.description}) did not fall: "
                    f"it went from {run.losses[0]:.4f} to {_final_loss(run):.4f}"
                )
            runs[setup].append(run)
    return runs


def milliseconds(runs: Sequence[Run]) -> list[float]:
    """Returns each run's mean step time in milliseconds, without the warm-up steps."""
    return [
        1000 * fmean(run.seconds[max(LEAST_WARM_UP, int(run.warm_up_share * len(run.seconds))) :])
        for run in runs
    ]


def ratios(slow: Sequence[Run], fast: Sequence[Run]) -> list[float]:
    return [a / b for a, b in zip(milliseconds(slow), milliseconds(fast), strict=True)]


def matches(trials: Runs, with_ddp: bool) -> list[tuple[Setup, Setup]]:
    """Returns the (gradmesh, peer) pairs to report.

    gradmesh's best set-up is paired with the fastest stock peer and with the best set-up of each
    tuned peer, the fastest first. With `with_ddp`, DDP is also paired with gradmesh on equally many
    ranks.
    """
    by_speed = sorted(trials, key=lambda setup: median(milliseconds(trials[setup])))
    ours = [setup for setup in by_speed if setup.system == "gradmesh"]
    peers = [setup for setup in by_speed if setup.system != "gradmesh"]
    on_ranks = [
        (own, peer)
        for own in ours
        for peer in peers
        if with_ddp and peer.system == "DDP" and own.ranks == peer.ranks
    ]
    fastest: dict[str, Setup] = {}
    for peer in peers:
        fastest.setdefault(peer.system if peer.system in TUNED else "stock", peer)
    return list(dict.fromkeys([*((ours[0], peer) for peer in fastest.values()), *on_ranks]))


def finalists(trials: Runs, with_ddp: bool) -> list[Setup]:
    """Returns the set-ups to time again: those in `matches`, and those close to the best."""
    pairs = matches(trials, with_ddp)
    times = {setup: median(milliseconds(runs)) for setup, runs in trials.items()}
    own, peer = pairs[0]
    return [
        setup
        for setup, time in times.items()
        if time <= CLOSE_RATIO * times[own if setup.system == own.system else peer]
        or any(setup in pair for pair in pairs)
    ]


def describe(runs: Runs) -> Iterator[str]:
    for setup, each in runs.items():
        yield (
            f"{setup.system:<16} {setup.description:<27} {with_range(milliseconds(each))} ms, "
            f"{max(run.peak_bytes for run in each) / 1e9:.2f} GB, "
            f"loss {each[0].losses[0]:.3f} -> {_final_loss(each[0]):.3f} in {len(each[0].losses)}"
        )


def verdict(runs: Runs, own: Setup, peer: Setup) -> str:
    return (
        f"gradmesh ({own.description}) is {with_range(ratios(runs[peer], runs[own]))} times as "
        f"fast as {peer.system} ({peer.description})"
    )


def _final_loss(run: Run) -> float:
    return fmean(run.losses[-max(2, len(run.losses) // 10) :])


def with_range(values: Sequence[float]) -> str:
    spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{median(values):.2f}{spread}"
