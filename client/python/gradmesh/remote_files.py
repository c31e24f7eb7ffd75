"""Reads files that a coordinator serves piece by piece."""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from gradmesh.errors import ClusterError

# Gives some of the bytes from an offset on, and none at the end.
type ReadAt = Callable[[int], bytes]

POLL_SECONDS = 0.2
_OVERLAP_BYTES = 256


def numbered_lines(read_at: ReadAt, is_final: Callable[[], bool]) -> Iterator[tuple[int, bytes]]:
    """Follows a growing file until `is_final`, and starts over if it is cut or rewritten.

    Lines are numbered from 0. The last comes without its newline if it has none.
    """
    offset, number, overlap, unfinished = 0, 0, b"", b""
    # Asked before reading, so that nothing that was written in between is missed.
    was_final = is_final()
    while True:
        # Reading a little again shows whether the file is still the one that was read before.
        data = read_at(offset - len(overlap))
        if not data.startswith(overlap):
            offset, number, overlap, unfinished = 0, 0, b"", b""
        elif new := data[len(overlap) :]:
            offset, overlap = offset + len(new), data[-_OVERLAP_BYTES:]
            *lines, unfinished = (unfinished + new).split(b"\n")
            yield from enumerate((line + b"\n" for line in lines), number)
            number += len(lines)
        elif was_final:
            break
        elif not (was_final := is_final()):
            time.sleep(POLL_SECONDS)
    if unfinished:
        yield number, unfinished


def download_folder(files: Mapping[str, ReadAt], directory: Path) -> None:
    """Makes `directory` appear with all the files, or not at all."""
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise FileExistsError(f"{directory} exists and is not an empty folder; choose another")
    draft = directory.with_name(f".download-{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        for name, read_at in files.items():
            if name in ("", ".", "..") or "/" in name:
                raise ClusterError(f"the coordinator lists {name!r}, which is no name of a file")
            with (draft / name).open("wb") as file:
                while data := read_at(file.tell()):
                    file.write(data)
                file.flush()
                os.fsync(file.fileno())
        # This fails if the folder has gained files in the meantime.
        draft.rename(directory)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
