"""Follows and downloads the files of a job, which the coordinator serves in chunks."""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from gradmesh.errors import ClusterError

# A ReadAt returns the next chunk of a file from an offset, or no bytes at the end of the file.
type ReadAt = Callable[[int], bytes]

POLL_SECONDS = 0.2
_OVERLAP_BYTES = 256


def numbered_lines(read_at: ReadAt, is_final: Callable[[], bool]) -> Iterator[tuple[int, bytes]]:
    """Yields (number, line) from a growing file, like `tail -f`, until `is_final` returns true.

    Lines are numbered from 0 and keep their newline, which the last may lack. If the file is
    truncated or rewritten, as after a restart from a checkpoint, reading starts again at line 0.
    """
    offset, number, overlap, unfinished = 0, 0, b"", b""
    # `is_final` is called before reading, so that the file's last writes are not missed.
    was_final = is_final()
    while True:
        # Reading the last bytes again reveals whether the file has been rewritten.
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
    """Downloads `files` atomically: `directory` appears with all of them, or not at all."""
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise FileExistsError(f"{directory} exists and is not an empty folder; choose another")
    draft = directory.with_name(f".download-{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        for name, read_at in files.items():
            if name in ("", ".", "..") or "/" in name:
                raise ClusterError(
                    f"cannot download the model: the coordinator lists {name!r}, which is not a "
                    "plain file name"
                )
            with (draft / name).open("wb") as file:
                while data := read_at(file.tell()):
                    file.write(data)
                file.flush()
                os.fsync(file.fileno())
        # The rename fails if the folder has gained files in the meantime.
        draft.rename(directory)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
