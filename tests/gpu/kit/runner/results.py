"""Holds the results of a stage that has been started."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from .ledger import FAILED, NOT_RUN, PASSED, Check


@dataclass
class StageResult:
    started: str
    # This says why the stage did not come to its end, and is empty if it did.
    cut_short: str
    device: str = ""
    seconds: float = 0
    checks: dict[str, Check] = field(default_factory=dict)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        result = cls(**fields)
        result.checks = {name: Check(**check) for name, check in fields["checks"].items()}
        return result

    @property
    def counts(self) -> Counter[str]:
        return Counter(check.outcome for check in self.checks.values())

    @property
    def outcome(self) -> str:
        if self.counts[FAILED] or self.cut_short:
            return FAILED
        if not self.counts[PASSED]:
            return NOT_RUN
        return "passed in part" if self.counts[NOT_RUN] else PASSED

    @property
    def summary(self) -> str:
        counts = [f"{self.counts[o]} {o}" for o in (PASSED, FAILED, NOT_RUN) if self.counts[o]]
        return "; ".join(filter(None, [", ".join(counts), self.cut_short]))
