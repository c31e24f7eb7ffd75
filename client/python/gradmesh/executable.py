"""Finds the `gradmesh` executable and runs it as a child process, for `local` and `staging`."""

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
class ProcessResult:
    """How the program ended. `error_message` is meaningful only if `exit_status` is not 0."""

    exit_status: int
    error_message: str


def find_program(given: str | os.PathLike[str] | None) -> list[str]:
    """Returns the command that starts the `gradmesh` program, or raises ClusterError."""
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
) -> ProcessResult:
    """Runs `command` to its end, and passes each line of its standard output to `take_line`.

    A KeyboardInterrupt is forwarded to the program, and raised again once the program has exited.
    """
    wrapper = [sys.executable, "-I", "-S", str(_PACKAGE / "exec_with_parent.py"), str(os.getpid())]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            [*wrapper, *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            # Otherwise the program would get Ctrl-C from the terminal and again from `_stop`, and
            # a second SIGINT means "stop without saving".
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
            raise KeyboardInterrupt(_error_message(errors)) from None
        except BaseException:
            _stop(process, display)
            raise
        error_message = _error_message(errors)
        if process.returncode < 0:
            error_message = (
                f"the gradmesh program was killed by {signal.Signals(-process.returncode).name}"
            )
        return ProcessResult(process.returncode, error_message)


def _stop(process: subprocess.Popen[bytes], display: ProgressDisplay) -> None:
    """Sends SIGINT and waits for the exit. Each further interrupt sends another SIGINT."""
    assert process.stdout is not None
    while True:
        try:
            process.send_signal(signal.SIGINT)
            display.print_once("stopping after a checkpoint; interrupt again to stop at once")
            process.stdout.read()
            process.wait()
        except KeyboardInterrupt:
            continue
        return


def _error_message(errors: IO[bytes]) -> str:
    """Returns what follows the last "gradmesh: " on standard error, or else all of the text."""
    errors.seek(0)
    text = "\n" + errors.read().decode(errors="replace")
    return text.rpartition("\ngradmesh: ")[2].strip()
