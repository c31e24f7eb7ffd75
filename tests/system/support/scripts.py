"""Runs a Python program in the test's own process, which has imported its libraries already."""

import io
import runpy
import sys
from contextlib import redirect_stdout
from unittest import mock


def output_of(path, *arguments):
    """Runs the file as `__main__`, and returns what it prints.

    The program shares the test's environment, working folder and imported modules. Use a subprocess
    where a fresh interpreter is the subject of the test.
    """
    command_line = [str(word) for word in (path, *arguments)]
    with mock.patch.object(sys, "argv", command_line), redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(path), run_name="__main__")
    return output.getvalue()
