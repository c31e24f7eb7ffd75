"""Joins a job's many small files into a few uploads. common/job/upload_pack.h has the format."""

import hashlib
import io
import os
import struct
from collections.abc import Mapping
from pathlib import Path

from gradmesh.errors import BadInputError
from gradmesh.v1.task_pb2 import UploadPack

# The `gradmesh` command cuts packs by the same rules, so neither sends again what the other has.
_LARGEST_FILE = 8 << 20
_FULL_PACK = 64 << 20


class Pack:
    """Stands for a pack's file. Each `open` reads the packed files, so only one is in memory."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        # The size leaves out the index.
        self.size = 0

    def __str__(self) -> str:
        return f"{len(self._files):,} files in {self._folder}"

    def add(self, key: str, file: Path, size: int) -> bool:
        """Adds a file, and returns whether that ends the pack."""
        name = os.path.relpath(key, self._folder)
        self._files[name] = file
        self.size += size
        # About one name in 1,024 ends a pack, so a new or a removed file changes only its own pack.
        return self.size >= _FULL_PACK or hashlib.sha256(name.encode()).hexdigest() < "004"

    def open(self, mode: str) -> io.BytesIO:
        """Acts as `Path.open` with the mode "rb"."""
        index, contents = UploadPack(), []
        for name, file in self._files.items():
            contents.append(file.read_bytes())
            index.entries.add(path=name, size=len(contents[-1]))
        header = index.SerializeToString()
        return io.BytesIO(b"".join([struct.pack("<q", len(header)), header, *contents]))


def packed(files: Mapping[str, Path]) -> dict[str, Path | Pack]:
    """Replaces the small files by packs. The keys are the paths at which the job looks for each."""
    uploads: dict[str, Path | Pack] = {}
    folder = os.path.commonpath([str(Path(key).parent) for key in files] or ["/"])
    pack: Pack | None = None
    number = 0
    for key in sorted(files):
        try:
            key.encode()
            size = files[key].stat().st_size
        except UnicodeError:
            raise BadInputError(f"the path {key!r} is not UTF-8") from None
        except OSError as error:
            raise BadInputError(f"cannot read {files[key]}: {error.strerror}") from None
        if size > _LARGEST_FILE:
            uploads[key] = files[key]
            continue
        if pack is None:
            pack = uploads[str(Path(folder, f".gradmesh-pack-{number:05}"))] = Pack(folder)
            number += 1
        if pack.add(key, files[key], size):
            pack = None
    return uploads
