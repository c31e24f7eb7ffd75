"""Gathers what a failed check has left behind, as pairs of a title and a text."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

type Evidence = list[tuple[str, str]]

LOG_PATTERNS = ["*.err", "*.out", "*.log", "metrics.jsonl", "job-*.json"]


def logs_in(folder: Path) -> Evidence:
    """Returns the output of programs, the jobs' files, and the logs of ranks, NCCL and daemons."""
    found = []
    for path in sorted(path for pattern in LOG_PATTERNS for path in folder.rglob(pattern)):
        with suppress(OSError):
            if text := path.read_text(errors="replace"):
                found.append((str(path.relative_to(folder)), text))
    return found


def processes(pids: list[int]) -> Evidence:
    """Says of each process what its threads are doing, which tells spinning from waiting."""
    lines = []
    for pid in pids:
        with suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
            lines.append(f"{pid} {command[:300]}")
            threads = Counter(map(_thread_state, Path(f"/proc/{pid}/task").iterdir()))
            lines += [f"    {count} x {state}" for state, count in threads.items()]
    return [("the processes that were still there", "\n".join(lines))] if lines else []


def _thread_state(task: Path) -> str:
    name, _, rest = (task / "stat").read_text().partition("(")[2].rpartition(") ")
    place = ""
    with suppress(OSError):
        place = (task / "wchan").read_text()
    return f"{name}: {rest[0]} {place}"
