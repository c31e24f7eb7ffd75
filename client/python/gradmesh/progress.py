"""Progress bars for training and uploads, drawn on standard error in terminals and notebooks."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from gradmesh.status import Status

with warnings.catch_warnings():
    # In a notebook without ipywidgets, tqdm complains and then draws with text, which is fine.
    warnings.filterwarnings("ignore", message="IProgress not found")
    from tqdm.auto import tqdm

# Bars are redrawn rarely when standard error is a file, so that they do not fill a log.
_SECONDS_BETWEEN_LOGGED_BARS = 5.0


class _StandardError:
    """Writes to sys.stderr, and ignores its errors, so that a closed pipe never stops a job."""

    def write(self, text: str) -> None:
        with suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError, AttributeError):
            sys.stderr.flush()

    def isatty(self) -> bool:
        with suppress(ValueError, AttributeError):
            return sys.stderr.isatty()
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


_STANDARD_ERROR = _StandardError()


def printable(text: str) -> str:
    """Escapes control characters, so that text from a job cannot send commands to a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def byte_counter(
    title: str, total: int, enabled: bool, delay: float = 0
) -> Iterator[Callable[[int], object]]:
    """Shows a bar after `delay` seconds. Yields a function that advances it by some bytes."""
    with tqdm(
        desc=title,
        total=total,
        unit="B",
        unit_scale=True,
        disable=not enabled,
        delay=delay,
        **_bar_options(),
    ) as bar:
        yield bar.update


def _bar_options() -> dict[str, Any]:
    is_watched = _STANDARD_ERROR.isatty() or "ipykernel" in sys.modules
    return {
        "file": _STANDARD_ERROR,
        "dynamic_ncols": _STANDARD_ERROR.isatty(),
        "mininterval": 0.1 if is_watched else _SECONDS_BETWEEN_LOGGED_BARS,
    }


class ProgressDisplay:
    """Shows a job's steps as a bar, and its warnings and evaluations as lines above it."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar: Any = None
        self._note = ""
        self._printed: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, status: Status) -> None:
        if not self._enabled:
            return
        for warning in status.warnings:
            self.print_once(f"warning: {warning}")
        for evaluation in status.details.progress.evaluations:
            metrics = "  ".join(f"{entry.name} {entry.value:#.4g}" for entry in evaluation.metrics)
            self.print_once(f"evaluation after step {evaluation.step:,}: {metrics}")
        self._draw(status)

    def print_once(self, line: str) -> None:
        """Prints a line above the bar. Repeats are dropped, since each status repeats old ones."""
        if self._enabled and line not in self._printed:
            self._printed.add(line)
            tqdm.write(printable(line), file=_STANDARD_ERROR)

    def _draw(self, status: Status) -> None:
        if self._bar is None:
            self._bar = tqdm(
                desc=printable(status.name),
                unit="step",
                initial=status.step,
                total=status.total_steps or None,
                miniters=0,
                **_bar_options(),
            )
        bar = self._bar
        # The bar is reset once the job knows its length, and when the job restarts from a
        # checkpoint.
        has_started = status.step > 0 and (bar.n == 0 or bar.total != status.total_steps)
        if has_started or status.step < bar.n:
            bar.reset(total=status.total_steps or None)
            bar.initial = bar.n = bar.last_print_n = status.step
        is_training = status.loss is not None and status.state in ("running", "succeeded")
        note = "" if is_training else printable(status.reason or status.state)
        bar.set_postfix_str(note or f"loss {status.loss:.4g}", refresh=note != self._note)
        self._note = note
        bar.update(status.step - bar.n)
