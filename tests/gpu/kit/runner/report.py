"""Keeps the report's folder up to date after every check, so that a killed runner leaves one."""

import json
import textwrap
import time
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from .evidence import Evidence
from .ledger import FAILED, Check
from .markdown import render
from .results import StageResult
from .stages import Stage

MOST_LOG_BYTES = 15 << 20
MOST_REASON_BYTES = 2000
# A failure takes at most this share of the room that is left in the log, so later ones find some.
LOG_SHARE = 1 / 25


def shortened(text: str, size: int) -> str:
    """Keeps the start and the end of a text, in at most `size` bytes."""
    raw, gap = text.encode(errors="replace"), b"\n[...]\n"
    if len(raw) > size:
        half = (size - len(gap)) // 2
        raw = raw[:half] + gap + raw[-half:] if half > 0 else b""
    return raw.decode(errors="ignore")


def _fitted(evidence: Evidence, size: int) -> str:
    """Gives each text an equal share of the bytes, and what short ones leave to the long ones."""
    texts = [f"\n----- {title}\n{text}\n" for title, text in evidence]
    for done, i in enumerate(sorted(range(len(texts)), key=lambda i: len(texts[i]))):
        texts[i] = shortened(texts[i], size // (len(texts) - done))
        size -= len(texts[i].encode())
    return "".join(texts)


class Report:
    def __init__(self, folder: Path, facts: dict[str, str]) -> None:
        """Extends the report in the folder if that is of the same kit and GPUs."""
        folder.mkdir(parents=True, exist_ok=True)
        self.page, self.log = folder / "report.md", folder / "failures.log"
        self._store = folder / "results.json"
        self._facts = facts
        self._start = time.monotonic()
        self.stages: dict[str, StageResult] = {}
        earlier = json.loads(self._store.read_text()) if self._store.exists() else None
        if earlier and all(earlier["facts"][k] == facts[k] for k in ("Kit", "GPUs and driver")):
            self.stages = {name: StageResult.of(each) for name, each in earlier["stages"].items()}
        else:
            self.log.write_text("")
        self._save()

    def begin(self, stage: Stage, keeps_checks: bool) -> None:
        earlier = self.stages.get(stage.name)
        self.stages[stage.name] = StageResult(
            started=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            cut_short="the runner was killed, or is still at work",
            checks=earlier.checks if earlier and keeps_checks else {},
        )
        self._start = time.monotonic()
        print(f"{stage.name}: {stage.purpose}", flush=True)
        self._save()

    def expect(self, stage: Stage, device: str, checks: list[Check]) -> None:
        result = self.stages[stage.name]
        result.device = device
        # A pytest that has failed before any plan was written keeps its entry.
        result.checks = {check.name: check for check in checks} | result.checks
        self._save()

    def add(self, stage: Stage, check: Check, evidence: Evidence) -> None:
        result = self.stages[stage.name]
        check.reason = shortened(check.reason.strip(), MOST_REASON_BYTES)
        result.checks[check.name] = check
        result.seconds = time.monotonic() - self._start
        print(f"  {check.outcome:<8}{check.seconds:4.0f} s  {check.name}", flush=True)
        if check.reason:
            print(textwrap.indent(shortened(check.reason, 500), " " * 18), flush=True)
        if check.outcome == FAILED:
            with self.log.open("ab") as log:
                room = int((MOST_LOG_BYTES - log.tell()) * LOG_SHARE)
                heading = f"\n===== {stage.name} of {result.started}: {check.name}\n"
                log.write(
                    shortened(heading + _fitted(evidence, room - len(heading)), room).encode()
                )
        self._save()

    def end(self, stage: Stage, cut_short: str) -> None:
        result = self.stages[stage.name]
        result.cut_short, result.seconds = cut_short, time.monotonic() - self._start
        self._save()

    def _save(self) -> None:
        stages = {name: asdict(result) for name, result in self.stages.items()}
        stored = json.dumps({"facts": self._facts, "stages": stages}, indent=1)
        for path, text in [(self._store, stored), (self.page, render(self._facts, self.stages))]:
            draft = path.with_suffix(".draft")
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
