"""Tells the code of the user's module from that of the libraries under it."""

import functools
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary

import sympy
import torch

_EXPORTER = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_FRAMEWORK = (_EXPORTER, _TORCH, Path(sympy.__file__).parent)


@functools.cache
def is_framework(filename: str) -> bool:
    """Whether the file is one of Python's own, or of those that do the tracing."""
    path = Path(filename)
    if filename.startswith("<frozen") or any(map(path.is_relative_to, _FRAMEWORK)):
        return True
    return path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(path)


def is_users(filename: str) -> bool:
    """Whether the file is neither of the framework nor of any other installed package."""
    return not is_framework(filename) and not _is_installed(Path(filename))


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def describe_place(calls: Sequence[FrameSummary]) -> str:
    """Gives the file and line number of the first of these calls that is the module's own.

    A module that has no code of its own is described by a line of PyTorch's layers.
    """
    candidates = [call for call in calls if not is_framework(call.filename)] or [
        call for call in calls if Path(call.filename).is_relative_to(_TORCH / "nn")
    ]
    if not candidates:
        return "the module"
    call = candidates[0]
    # A Program is published with its model, so it names no folder and quotes no source.
    return f"{Path(call.filename).name}:{call.lineno}"
