"""Finds and runs the `gradmesh` program."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gradmesh.errors import ClusterError
from gradmesh.progress import ProgressDisplay

_PACKAGE = Path(__file__).resolve().parent
_IN_WHEEL = _PACKAGE.parent / "gradmesh_programs/__init__.py"
_IN_CHECKOUT = _PACKAGE / "../../../build/bin/gradmesh"


@dataclass(frozen=True)
class Ending:
    exit_status: int
    complaint: str


def find_program(given: str | os.PathLike[str] | None) -> list[str]:
    """Returns the words that start the `gradmesh` program."""
    if chosen := given or os.environ.get("GRADMESH"):
        if found := shutil.which(os.fspath(chosen)):
            return [found]
        origin = "the argument program" if given else "the environment variable GRADMESH"
        raise ClusterError(f"{origin} names {chosen}, which is not a program that can be run")
    # The wheel's own script is on the PATH only while its environment is activated.
    if _IN_WHEEL.exists():
        return [sys.executable, "-P", str(_IN_WHEEL)]
    if found := shutil.which("gradmesh") or shutil.which(_IN_CHECKOUT):
        return [found]
    raise ClusterError(
        "the gradmesh program is not on the PATH, and this package does not include it; install "
        "the wheel that does, or build it with ./dev build and name it in the environment "
        "variable GRADMESH"
    )


def run_program(
    command: list[str], take_line: Callable[[bytes], None], display: ProgressDisplay
) -> Ending:
    """Passes each KeyboardInterrupt on to the program, and raises one once that has ended."""
    tether = [sys.executable, "-I", "-S", str(_PACKAGE / "tether.py"), str(os.getpid())]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            [*tether, *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            # Otherwise Ctrl-C would reach it twice, and the second means "do not save".
            start_new_session=True,
        ) as process,
    ):
        assert process.stdout is not None
        try:
            for line in process.stdout:
                take_line(line)
            process.wait()
        except KeyboardInterrupt:
            _stop(process, display)
            raise KeyboardInterrupt(_complaint(errors)) from None
        except BaseException:
            _stop(process, display)
            raise
        complaint = _complaint(errors)
        if process.returncode < 0:
            complaint = f"gradmesh was ended by {signal.Signals(-process.returncode).name}"
        return Ending(process.returncode, complaint)


def _stop(process: subprocess.Popen[bytes], display: ProgressDisplay) -> None:
    assert process.stdout is not None
    while True:
        try:
            process.send_signal(signal.SIGINT)
            display.say("stopping after a checkpoint; interrupt again to stop at once")
            process.stdout.read()
            process.wait()
        except KeyboardInterrupt:
            continue
        return


def _complaint(errors: IO[bytes]) -> str:
    errors.seek(0)
    text = "\n" + errors.read().decode(errors="replace")
    return text.rpartition("\ngradmesh: ")[2].strip()
