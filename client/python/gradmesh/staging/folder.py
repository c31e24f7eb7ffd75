"""The content-addressed folder that holds staged files.

Each entry is a subfolder that is named by the hash of its contents. The same table therefore gets
the same path in every run, and hits the engine's cache of prepared data. Several processes may
share the folder: each holds a shared lock on the entries that it uses, and deletes unlocked entries
when it finishes.
"""

import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# Entries of this kind are never deleted. They are small, and exporting a model from a checkpoint
# needs them after the run.
ATTACHMENTS = "attachments"


class StagingFolder:
    def __init__(self, root: Path, held: ExitStack) -> None:
        """Entries that this object adds stay locked against deletion until `held` is closed."""
        self._root = root
        self._held = held

    @classmethod
    @contextmanager
    def private(cls) -> Iterator["StagingFolder"]:
        """Opens the folder in the user's cache. On exit, deletes the entries that no run uses."""
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        root = Path(cache, "gradmesh/staged").absolute()
        try:
            with ExitStack() as held:
                yield cls(root, held)
        finally:
            with suppress(OSError):
                _delete_unused(root)

    def holds(self, path: Path) -> bool:
        """Returns whether `path`, which must be absolute and normalized, is in this folder."""
        return path.is_relative_to(os.path.normpath(self._root))

    def add[T](self, kind: str, write: Callable[[Path], T]) -> tuple[Path, Path, T]:
        """Calls `write` on a temporary folder, and then renames that folder by its contents.

        Returns the temporary path, the final path, and the result of `write`.
        """
        self._root.mkdir(parents=True, exist_ok=True)
        # The entries are copies of tables and weights that may be private.
        self._root.chmod(0o700)
        draft = _new_draft(self._root)
        try:
            with _locked(self._root, fcntl.LOCK_EX):
                draft.mkdir()
                self._held.enter_context(_locked(draft, fcntl.LOCK_SH))
            result = write(draft)
            entry = self._root / f"{kind}-{_sync_and_hash(draft)}"
            with _locked(self._root, fcntl.LOCK_EX):
                try:
                    draft.rename(entry)
                except OSError:
                    if not entry.is_dir():
                        raise
                self._held.enter_context(_locked(entry, fcntl.LOCK_SH))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return draft, entry, result


def _new_draft(root: Path) -> Path:
    return root / f"draft-{uuid.uuid4().hex}"


def _sync_and_hash(draft: Path) -> str:
    """Syncs the files to disk, and returns a hash of their names and contents."""
    digest = hashlib.sha256()
    for path in sorted(path for path in draft.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            digest.update(bytes(path.relative_to(draft)) + b"\0")
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _delete_unused(root: Path) -> None:
    """Deletes the entries that no process has locked, except for attachments."""
    with _locked(root, fcntl.LOCK_EX):
        for entry in list(root.iterdir()):
            if not entry.name.startswith(ATTACHMENTS):
                with suppress(OSError), _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    # The rename keeps a half-deleted entry from being taken for a complete one.
                    shutil.rmtree(entry.rename(_new_draft(root)))


@contextmanager
def _locked(directory: Path, how: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        # A forked child would otherwise keep the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
