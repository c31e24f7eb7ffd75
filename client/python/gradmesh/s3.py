"""`S3Path`, through which the client reads objects. It uses Arrow's S3 file system."""

import importlib
import os
import posixpath
from typing import Any, Literal, Self

SCHEME = "s3://"


class S3Path(str):
    """An s3:// URL, with those methods of `pathlib.Path` that name and read files.

    It is a string, so a job takes it as it is. Reading uses the same AWS_* variables as gradmesh's
    programs, and raises OSError if it fails.
    """

    __slots__ = ()

    def __new__(cls, url: str) -> Self:
        normal = posixpath.normpath("/" + url.removeprefix(SCHEME))
        return super().__new__(cls, SCHEME + normal.lstrip("/"))

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(f"{self}/{name}")

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def parent(self) -> "S3Path":
        return self / ".."

    def exists(self) -> bool:
        return self._kind() != "NotFound"

    def is_dir(self) -> bool:
        return self._kind() == "Directory"

    def open(self, mode: Literal["rb"] = "rb") -> Any:
        """Returns a binary file that can seek, and fetches only what is read."""
        if mode != "rb":
            raise ValueError(f"{self} can be opened only with the mode 'rb', not {mode!r}")
        return _store().open_input_file(self.removeprefix(SCHEME))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def _kind(self) -> str:
        return str(_store().get_file_info(self.removeprefix(SCHEME)).type.name)


def _store() -> Any:
    # This module is slow to load, and most scripts name no URL.
    fs = importlib.import_module("pyarrow.fs")
    options = {
        "endpoint_override": os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL"),
        "tls_ca_file_path": os.getenv("AWS_CA_BUNDLE"),
    }
    return fs.S3FileSystem(**{name: value for name, value in options.items() if value})
