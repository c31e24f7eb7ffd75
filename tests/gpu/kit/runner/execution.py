"""Runs one stage, in such a way that a check that hangs or crashes costs only itself."""

import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from . import evidence, host
from .ledger import FAILED, NOT_RUN, RUNNING, Check, Entry, Ledger
from .pytest_process import PytestProcess
from .report import Report
from .stages import Stage

# A check runs two or three jobs side by side, each of which keeps a core busy.
CORES_PER_CHECK = 4


@dataclass(frozen=True)
class Limits:
    stage_seconds: float
    check_seconds: float
    # Only the checks whose names contain this text run.
    only: str


def run_stage(stage: Stage, limits: Limits, report: Report) -> None:
    with TemporaryDirectory(prefix="kit-", ignore_cleanup_errors=True) as folder:
        _Execution(stage, limits, report, Ledger(Path(folder))).run()


class _Execution:
    def __init__(self, stage: Stage, limits: Limits, report: Report, ledger: Ledger) -> None:
        self._stage, self._limits, self._report, self._ledger = stage, limits, report, ledger
        self._processes: dict[int, PytestProcess] = {}
        self._reported: set[int] = set()
        self._is_planned = False

    def run(self) -> None:
        deadline = time.monotonic() + self._limits.stage_seconds
        cause = "the runner was stopped"
        self._report.begin(self._stage, keeps_checks=bool(self._limits.only))
        try:
            for _ in range(min(self._stage.concurrency, max(1, host.cores() // CORES_PER_CHECK))):
                self._add_process()
            while self._processes and time.monotonic() < deadline:
                time.sleep(0.1)
                self._supervise()
            cause = f"the stage reached its limit of {self._limits.stage_seconds:.0f} s"
        finally:
            was_cut_short = bool(self._processes)
            for process in list(self._processes.values()):
                self._close(process, cause)
            self._report.end(self._stage, cause if was_cut_short else "")

    def _add_process(self) -> None:
        process = PytestProcess(
            self._stage, self._ledger, self._limits.check_seconds, self._limits.only
        )
        self._processes[process.child.pid] = process

    def _supervise(self) -> None:
        self._report_news()
        for process in list(self._processes.values()):
            status = process.child.poll()
            running = self._running_in(process)
            if status is not None:
                self._close(process, f"pytest ended with status {status}")
            elif running and time.monotonic() - running[1].start > self._limits.check_seconds:
                self._close(process, f"the check hung for {self._limits.check_seconds:.0f} s")
            else:
                continue
            # Each new process follows a check that has been taken, so this cannot go on for ever.
            if running:
                self._add_process()
            elif status != 0:
                self._report_broken(process)

    def _running_in(self, process: PytestProcess) -> tuple[int, Entry] | None:
        for number, entry in self._ledger.entries().items():
            if entry.pid == process.child.pid and entry.check.outcome == RUNNING:
                return number, entry
        return None

    def _close(self, process: PytestProcess, cause: str) -> None:
        """Ends the process and its descendants, and fails the check that it was running."""
        left = evidence.processes(process.pids())
        process.end()
        del self._processes[process.child.pid]
        self._report_news()
        if running := self._running_in(process):
            number, entry = running
            entry.check.outcome, entry.check.reason = FAILED, cause
            entry.check.seconds = time.monotonic() - entry.start
            self._ledger.write(number, entry)
            self._report_entry(number, entry, left + evidence.logs_in(process.temporary))

    def _report_broken(self, process: PytestProcess) -> None:
        """Reports a pytest that has failed outside any check, as it does at a bad import."""
        lines = process.output.read_text(errors="replace").strip().splitlines()
        errors = [line for line in lines if line.startswith("E ")] or lines[-3:]
        reason = "\n".join([f"pytest ended with status {process.child.returncode}", *errors])
        check = Check("the stage's own code", FAILED, reason)
        self._report.add(self._stage, check, evidence.logs_in(process.temporary))

    def _report_news(self) -> None:
        entries = self._ledger.entries()
        if not self._is_planned and (plan := self._ledger.plan()):
            self._is_planned = True
            reasons = {True: "the stage did not get so far", False: "it was not asked for"}
            checks = [
                Check(name, NOT_RUN, reasons[self._limits.only in name]) for name in plan.names
            ]
            self._report.expect(self._stage, plan.device, checks)
        for number, entry in sorted(entries.items()):
            if entry.check.outcome != RUNNING and number not in self._reported:
                self._report_entry(number, entry, [])

    def _report_entry(self, number: int, entry: Entry, more: evidence.Evidence) -> None:
        self._reported.add(number)
        found = []
        if entry.check.outcome == FAILED:
            found = [("the failure", entry.traceback or entry.check.reason), *more]
            found += evidence.logs_in(Path(entry.folder)) if entry.folder else []
        self._report.add(self._stage, entry.check, found)
