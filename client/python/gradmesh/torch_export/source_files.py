"""Classifies source files as the user's or a library's, to blame the right line in errors."""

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
    """Returns whether the file belongs to the standard library, torch, sympy or this package."""
    path = Path(filename)
    if filename.startswith("<frozen") or any(map(path.is_relative_to, _FRAMEWORK)):
        return True
    return path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(path)


def is_users(filename: str) -> bool:
    """Returns whether the file belongs neither to the framework nor to an installed package."""
    return not is_framework(filename) and not _is_installed(Path(filename))


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def describe_place(calls: Sequence[FrameSummary]) -> str:
    """Returns "file:line" for the first of `calls` that is outside the framework.

    If the module has no code of its own, the line is one in torch.nn.
    """
    candidates = [call for call in calls if not is_framework(call.filename)] or [
        call for call in calls if Path(call.filename).is_relative_to(_TORCH / "nn")
    ]
    if not candidates:
        return "the module"
    call = candidates[0]
    # A Program is published with its model, so it names no folder and quotes no source.
    return f"{Path(call.filename).name}:{call.lineno}"
