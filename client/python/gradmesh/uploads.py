"""Uploads a job's files for `Client.submit`.

The coordinator stores each account's files by their SHA-256, so a file is sent only once, and an
interrupted upload resumes where it stopped. It asks for a stored file again if that is damaged.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gradmesh.connection import Connection
from gradmesh.errors import BadInputError, ClusterError, LimitError
from gradmesh.progress import byte_counter
from gradmesh.upload_packs import Pack
from gradmesh.v1.coordinator_pb2 import UploadChunkRequest, UploadChunkResponse

_CHUNK_BYTES = 2 << 20
_MOST_FILES = 10_000
# An upload starts again when the coordinator restarts or its storage has been away.
_MOST_RESTARTS = 5


def upload_files(
    connection: Connection, files: Mapping[str, Path | Pack], progress: bool
) -> dict[str, str]:
    """Uploads the files that the coordinator lacks. Returns each key's SHA-256."""
    if len(files) > _MOST_FILES:
        raise LimitError(
            f"the job has {len(files):,} files to upload, but the limit is {_MOST_FILES:,}; merge "
            "them into fewer files, or put them where the cluster can read them"
        )
    with byte_counter("hashing", sum(map(_size, files.values())), progress, delay=1) as count:
        uploads = {key: _Upload(connection, path, count) for key, path in files.items()}
    distinct = {upload.sha256: upload for upload in uploads.values()}.values()
    # Querying every file first gives the bar its total, and reports a limit before any bytes are
    # sent.
    for upload in distinct:
        upload.query_progress()
    if missing := [upload for upload in distinct if not upload.is_complete]:
        total = sum(upload.size - upload.received for upload in missing)
        with byte_counter("uploading", total, progress) as count:
            for upload in missing:
                upload.finish(count)
    return {key: upload.sha256 for key, upload in uploads.items()}


class _Upload:
    """The upload of one file. The constructor hashes the file."""

    def __init__(
        self, connection: Connection, path: Path | Pack, count: Callable[[int], object]
    ) -> None:
        self._connection, self._path = connection, path
        digest = hashlib.sha256()
        with _opened(path) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                count(len(chunk))
            self.sha256, self.size = digest.hexdigest(), file.tell()
        self.received, self.is_complete = 0, False

    def query_progress(self) -> None:
        """Asks the coordinator how much of the file it has, and waits while it checks a copy."""
        while self._send(b"").is_verifying:
            pass

    def finish(self, count: Callable[[int], object]) -> None:
        """Sends the rest of the file, and reports each chunk's size to `count`."""
        restarts = 0
        with _opened(self._path) as file:
            while not self.is_complete:
                # The coordinator names the next offset, so a lost or repeated chunk is harmless.
                start = file.seek(self.received)
                chunk = file.read(min(_CHUNK_BYTES, self.size - start))
                if not chunk and start < self.size:
                    raise BadInputError(
                        f"cannot upload {self._path}: the file was truncated during the upload"
                    )
                # After a restart, the coordinator may find that it has the whole file already.
                if self._send(chunk).is_verifying:
                    self.query_progress()
                if self.received == start and not self.is_complete:
                    raise ClusterError(
                        f"cannot upload {self._path}: the coordinator accepts no more of the file"
                    )
                restarts += self.received < start
                if restarts > _MOST_RESTARTS:
                    raise ClusterError(
                        f"cannot upload {self._path}: the coordinator has lost it {restarts} "
                        "times; check the cluster's storage"
                    )
                count(self.received - start)

    def _send(self, chunk: bytes) -> UploadChunkResponse:
        request = UploadChunkRequest(
            sha256=self.sha256, size=self.size, offset=self.received, data=chunk
        )
        try:
            answer = self._connection.call("UploadChunk", request, UploadChunkResponse)
        except (BadInputError, LimitError) as error:
            raise type(error)(f"cannot upload {self._path}: {error}") from None
        self.is_complete = answer.is_complete
        self.received = self.size if answer.is_complete else answer.received
        return answer


def _size(path: Path | Pack) -> int:
    if isinstance(path, Pack):
        return path.size
    with _opened(path) as file:
        return file.seek(0, os.SEEK_END)


@contextmanager
def _opened(path: Path | Pack) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise BadInputError(f"cannot read {error.filename or path}: {error.strerror}") from None
