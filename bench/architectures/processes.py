"""Runs trials side by side, each in a process of its own that is forked from this one.

A fork inherits the imported libraries, which would otherwise take longer than most trials.
"""

import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.architectures.cases import Case, Outcome, Verdict

# A trial gets a scratch folder, and yields its outcome. Each outcome before the last one says how
# to judge the trial if it should die from then on.
type Trial = Callable[[Case, Path], Iterable[Outcome]]


@dataclass(frozen=True)
class Limits:
    jobs: int
    seconds: float
    # Each process of a trial may allocate this much beyond what the sweep has at the fork.
    gibibytes: float


def run_trials(trial: Trial, cases: list[Case], limits: Limits) -> Iterator[tuple[Case, Outcome]]:
    """Yields each case with its outcome, in the order in which they end."""
    waiting, running = cases[::-1], list[_TrialProcess]()
    try:
        while waiting or running:
            while waiting and len(running) < limits.jobs:
                running.append(_TrialProcess(trial, waiting.pop(), limits))
            wait([each.pipe for each in running], timeout=1)
            for each in list(running):
                if outcome := each.poll():
                    running.remove(each)
                    yield each.case, outcome
    finally:
        for each in running:
            each.end()


class _TrialProcess:
    def __init__(self, trial: Trial, case: Case, limits: Limits) -> None:
        self.case = case
        self._limits = limits
        self._latest = Outcome(Verdict.NOT_RUN, "at the start")
        self._scratch = TemporaryDirectory(prefix="gradmesh-sweep-", ignore_cleanup_errors=True)
        context = multiprocessing.get_context("fork")
        self.pipe, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=self._run, args=(trial, sender))
        self._start = time.monotonic()
        self._process.start()
        sender.close()

    def poll(self) -> Outcome | None:
        """Returns the outcome once the trial has ended, and ends one that is out of time."""
        seconds = round(time.monotonic() - self._start, 1)
        try:
            while self.pipe.poll():
                if (outcome := self.pipe.recv()) is None:
                    self.end()
                    return replace(self._latest, seconds=seconds)
                self._latest = outcome
        except EOFError:
            self.end()
            fate = f"the process died with status {self._process.exitcode}"
        else:
            if seconds <= self._limits.seconds:
                return None
            self.end()
            fate = f"over the limit of {self._limits.seconds:g} s"
        return Outcome(self._latest.verdict, f"{fate}, {self._latest.reason}", seconds)

    def end(self) -> None:
        """Kills the process and all that it has started, and removes its files."""
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.pipe.close()
        self._scratch.cleanup()

    def _run(self, trial: Trial, sender: Connection) -> None:
        os.setsid()
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        most = data_pages * resource.getpagesize() + int(self._limits.gibibytes * 2**30)
        resource.setrlimit(
            resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1])
        )
        folder = Path(self._scratch.name)
        os.environ.update(XDG_CACHE_HOME=str(folder / "cache"), GRADMESH_CACHE=str(folder / "data"))
        for outcome in trial(self.case, folder):
            sender.send(outcome)
        sender.send(None)
