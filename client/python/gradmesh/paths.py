"""Checks that the paths which users pass are local paths and not URLs."""

import os
import re
from pathlib import Path

from gradmesh.errors import BadInputError

# One slash is enough to match, since a Path collapses a URL's two slashes into one.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]*:/")


def is_url(path: str | os.PathLike[str]) -> bool:
    return _URL.match(os.fspath(path)) is not None


def local_path(path: str | os.PathLike[str]) -> Path:
    """Makes a path absolute, and refuses a URL, which would become a folder named "s3:"."""
    if is_url(path):
        raise BadInputError(
            f"{os.fspath(path)!r} is a URL, but gradmesh reads and writes only files; mount that "
            "storage, or copy to and from a folder"
        )
    return Path(path).absolute()
