"""Lays the results out as one Markdown page."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from .ledger import FAILED, NOT_RUN
from .results import StageResult
from .stages import STAGES


def render(facts: Mapping[str, str], results: Mapping[str, StageResult]) -> str:
    parts = [
        "# The GPU check",
        _table(["Stage", "Outcome", "Checks", "Device", "Seconds"], list(_overview(results))),
        "The logs of the failed checks' jobs, ranks and NCCL are in `failures.log`.",
        _table(["Fact", "Value"], list(facts.items())),
    ]
    for name in STAGES:
        if name in results:
            parts += _section(name, results[name])
    return "\n\n".join(parts) + "\n"


def _overview(results: Mapping[str, StageResult]) -> Iterator[list[str]]:
    for name in STAGES:
        if result := results.get(name):
            yield [name, result.outcome, result.summary, result.device, f"{result.seconds:.0f}"]
        else:
            yield [name, NOT_RUN, "the stage was not started", "", ""]


def _section(name: str, result: StageResult) -> list[str]:
    rows, blocks = [], []
    for check in result.checks.values():
        remarks = [figure for figure in check.figures if "\n" not in figure]
        texts = [figure for figure in check.figures if "\n" in figure]
        if check.outcome == FAILED:
            texts.insert(0, check.reason)
        elif check.reason:
            remarks.insert(0, check.reason)
        rows.append([check.name, check.outcome, f"{check.seconds:.0f}", "<br>".join(remarks)])
        if texts:
            blocks.append(f"### {check.name}: {check.outcome}")
            blocks += [textwrap.indent(text.rstrip(), "    ") for text in texts]
    return [
        f"## {name}: {result.outcome}",
        f"This stage checks {STAGES[name].purpose}. It started at {result.started}.",
        _table(["Check", "Outcome", "Seconds", "Figures, or why it was not run"], rows),
        *blocks,
    ]


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(c.replace("|", "\\|").replace("\n", " ") for c in cells) + " |"

    return "\n".join([line(heads), "|---" * len(heads) + "|", *map(line, rows)])
