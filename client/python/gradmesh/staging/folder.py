"""The content-addressed folder that holds staged files.

Each entry is a subfolder that is named by the hash of its contents. The same table therefore gets
the same path in every run, and hits the engine's cache of prepared data. Processes on several
hosts may share the folder: each holds a shared lock on the entries that it uses, and deletes
unlocked entries when it finishes.

NFS passes a lock on to its server only if it is on a regular file, which must be open for writing
if the lock is exclusive. So each entry has a lock file of its name, in a folder beside this one.
Those files are opened and removed only under one further lock, that of the whole folder.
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
# A process whose file system has no locks cannot show that it is alive. It keeps its files in
# entries of this kind, which it shares with no other process and deletes itself.
_UNLOCKED = "unlocked"
_WHOLE_FOLDER = "folder"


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
        for folder in (self._root, _locks_of(self._root)):
            folder.mkdir(parents=True, exist_ok=True)
            # The entries are copies of tables and weights that may be private.
            folder.chmod(0o700)
        with _locked(self._root, _WHOLE_FOLDER, fcntl.LOCK_EX) as has_locks:
            draft = _new_entry(self._root, "draft")
            if not (has_locks and self._hold(draft)):
                draft, has_locks = _new_entry(self._root, _UNLOCKED), False
            draft.mkdir()
        self._held.callback(shutil.rmtree, draft, ignore_errors=True)
        result = write(draft)
        entry = self._root / f"{kind}-{_sync_and_hash(draft)}"
        with _locked(self._root, _WHOLE_FOLDER, fcntl.LOCK_EX) as is_alone:
            if kind != ATTACHMENTS and not (has_locks and is_alone and self._hold(entry)):
                return draft, draft, result
            try:
                draft.rename(entry)
            except OSError:
                if not entry.is_dir():
                    raise
        shutil.rmtree(draft, ignore_errors=True)
        return draft, entry, result

    def _hold(self, entry: Path) -> bool:
        """Locks an entry against deletion, and returns whether the file system could do that."""
        return self._held.enter_context(_locked(self._root, entry.name, fcntl.LOCK_SH))


def _new_entry(root: Path, kind: str) -> Path:
    return root / f"{kind}-{uuid.uuid4().hex}"


def _locks_of(root: Path) -> Path:
    return root.with_name(f"{root.name}-locks")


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
    with _locked(root, _WHOLE_FOLDER, fcntl.LOCK_EX) as is_alone:
        names = {path.name for folder in (root, _locks_of(root)) for path in folder.iterdir()}
        for name in names - {_WHOLE_FOLDER} if is_alone else ():
            if not name.startswith((ATTACHMENTS, _UNLOCKED, ".")):
                with suppress(OSError):
                    _delete_if_unused(root, name)


def _delete_if_unused(root: Path, name: str) -> None:
    with _locked(root, name, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_unused:
        if not is_unused:
            return
    (_locks_of(root) / name).unlink()
    # The rename keeps a half-deleted entry from being taken for a complete one.
    shutil.rmtree((root / name).rename(_new_entry(root, "draft")))


@contextmanager
def _locked(root: Path, name: str, how: int) -> Iterator[bool]:
    """Yields whether the lock was taken. It is not if it is busy, or if locks are unsupported."""
    with ExitStack() as undo:
        file = undo.enter_context((_locks_of(root) / name).open("a+b"))
        try:
            fcntl.flock(file, how)
        except OSError:
            is_held = False
        else:
            is_held = True
            # A forked child would otherwise keep the lock.
            undo.callback(fcntl.flock, file, fcntl.LOCK_UN)
        yield is_held
