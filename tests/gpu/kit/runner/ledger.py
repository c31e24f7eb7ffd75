"""The folder through which a stage's pytest processes share out checks and tell their outcomes."""

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

PASSED, FAILED, NOT_RUN, RUNNING = "passed", "FAILED", "not run", "running"


@dataclass
class Check:
    name: str
    outcome: str = NOT_RUN
    reason: str = ""
    seconds: float = 0
    # The figures are what the check has measured. One of several lines is a program's own table.
    figures: list[str] = field(default_factory=list)


@dataclass
class Entry:
    """A check that a process has taken."""

    check: Check
    pid: int
    # This is a reading of the monotonic clock, which all processes of a host share.
    start: float
    # The folder holds the files of the check's jobs.
    folder: str = ""
    traceback: str = ""


@dataclass(frozen=True)
class Plan:
    device: str
    names: list[str]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write_plan(self, plan: Plan) -> None:
        self._write("plan.json", plan)

    def plan(self) -> Plan | None:
        path = self.folder / "plan.json"
        return Plan(**json.loads(path.read_text())) if path.exists() else None

    def take(self, number: int, name: str) -> Entry | None:
        """Returns None if another process has taken the check."""
        try:
            (self.folder / f"taken-{number}").touch(exist_ok=False)
        except FileExistsError:
            return None
        entry = Entry(Check(name, RUNNING), os.getpid(), time.monotonic())
        self.write(number, entry)
        return entry

    def write(self, number: int, entry: Entry) -> None:
        self._write(f"entry-{number}.json", entry)

    def entries(self) -> dict[int, Entry]:
        found = {}
        for path in self.folder.glob("entry-*.json"):
            fields = json.loads(path.read_text())
            fields["check"] = Check(**fields["check"])
            found[int(path.stem.removeprefix("entry-"))] = Entry(**fields)
        return found

    def _write(self, name: str, record: Plan | Entry) -> None:
        draft = self.folder / f"draft-{os.getpid()}"
        draft.write_text(json.dumps(asdict(record)))
        draft.replace(self.folder / name)
