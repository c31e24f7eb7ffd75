"""Checks the paths that users pass, each of which is a path on this host or an s3:// URL."""

import os
import re
from pathlib import Path

from gradmesh.errors import BadInputError
from gradmesh.s3 import SCHEME, S3Path

type AnyPath = Path | S3Path

# One slash is enough to match, since a Path collapses a URL's two slashes into one.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]*?):/")
_BUCKET = re.compile(re.escape(SCHEME) + r"[A-Za-z0-9._-]+(/|$)")


def is_url(path: str | os.PathLike[str]) -> bool:
    """Returns whether the path is a URL of any kind, even one that gradmesh cannot use."""
    return _URL.match(os.fspath(path)) is not None


def any_path(path: str | os.PathLike[str]) -> AnyPath:
    """Makes a path absolute, or checks a URL by the rules of CheckPath in the engine."""
    text = os.fspath(path)
    if not (url := _URL.match(text)):
        return Path(text).absolute()
    # No message quotes the URL, because it may have a password or a signature in it.
    if url[1] != "s3":
        raise BadInputError(
            f'this is a URL of the kind "{url[1]}", but gradmesh reads and writes only files and '
            "s3:// URLs; mount that storage, or copy to and from a folder"
        )
    if not text.startswith(SCHEME):
        raise BadInputError(
            "this URL has only one slash after s3:, as Python's pathlib leaves it; write "
            "s3://BUCKET/KEY, and pass it as a string"
        )
    if not _BUCKET.match(text):
        raise BadInputError(
            "a URL is s3://BUCKET/KEY, and a bucket's name has only letters, digits, dots and "
            "hyphens. Give credentials and an endpoint in the AWS_* variables"
        )
    return S3Path(text)


def local_path(path: str | os.PathLike[str]) -> Path:
    """Makes a path absolute, and refuses a URL, which would become a folder named "s3:"."""
    found = any_path(path)
    if isinstance(found, S3Path):
        raise BadInputError(f"{found} is a URL, but this must be a path on a disk")
    return found
