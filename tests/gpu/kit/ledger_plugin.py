"""The pytest plugin with which a process takes checks from the runner's ledger and answers them."""

import time

import pytest

from device import DESCRIPTION
from runner.ledger import FAILED, NOT_RUN, PASSED, Plan


def name_of(item):
    words, bracket, parameters = item.name.removeprefix("test_").partition("[")
    return words.replace("_", " ") + (f" [{parameters}" if bracket else "")


class LedgerPlugin:
    def __init__(self, ledger, only):
        self._ledger, self._only = ledger, only
        self._number, self._entry, self._outcome = None, None, None

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("the stage's file cannot be loaded")
        names = [name_of(item) for item in session.items]
        self._ledger.write_plan(Plan(DESCRIPTION, names))
        for number, (item, name) in enumerate(zip(session.items, names, strict=True)):
            if self._only in name and (entry := self._ledger.take(number, name)):
                self._number, self._entry, self._outcome = number, entry, NOT_RUN
                # Which check this process takes next is not known yet.
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                entry.check.outcome = self._outcome
                entry.check.seconds = time.monotonic() - entry.start
                self._ledger.write(number, entry)
        # The ledger has the checks' failures, so the exit status tells only of pytest's own.
        session.testsfailed = 0
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        entry = self._entry
        entry.folder = entry.folder or str((item.funcargs or {}).get("tmp_path", ""))
        entry.check.figures = [text for _, text in item.user_properties]
        if report.failed:
            self._outcome = FAILED
            message = call.excinfo.exconly() if call.excinfo else report.longreprtext
            entry.check.reason += message.removeprefix("Failed: ") + "\n"
            entry.traceback += f"{report.longreprtext}\n{report.capstderr}\n"
        elif report.skipped:
            entry.check.reason += str(call.excinfo.value)
        elif call.when == "call":
            self._outcome = PASSED
        self._ledger.write(self._number, entry)
        return report
