"""Follows and downloads the files of a job, which the coordinator serves in chunks."""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gradmesh.errors import ClusterError

# A ReadAt returns the next chunk of a file from an offset, or no bytes at the end of the file.
type ReadAt = Callable[[int], bytes]

POLL_SECONDS = 0.2
_OVERLAP_BYTES = 256
_LARGEST_HEADER = 100_000_000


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
            if name.endswith(".safetensors") and not _has_stated_size(draft / name):
                raise ClusterError(
                    f"cannot download the model: {name} is cut short or damaged on the cluster; "
                    "`gradmesh export` writes the model again from a checkpoint"
                )
        _sync_folder(draft)
        # The rename fails if the folder has gained files in the meantime.
        draft.rename(directory)
        _sync_folder(directory.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _has_stated_size(weights: Path) -> bool:
    """Returns whether a safetensors file ends where its header says.

    The file's checksum is a CRC-32C, which the standard library cannot compute. Every job that
    reads the file verifies it.
    """
    size = weights.stat().st_size
    with weights.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, size, _LARGEST_HEADER)))
            header.pop("__metadata__", None)
            end: int = max((entry["data_offsets"][1] for entry in header.values()), default=0)
            return size == 8 + length + end
        except (ValueError, LookupError, TypeError, AttributeError):
            return False


def _sync_folder(folder: Path) -> None:
    # Some file systems cannot sync a folder, and the download is no worse for that.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
