"""Walks the Python call stack, for hooks whose effect depends on who has called them."""

import sys
from collections.abc import Iterator
from types import FrameType


def calling_frames() -> Iterator[FrameType]:
    """Yields the frames of the current thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
